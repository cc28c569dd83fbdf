"""A signal can cut any system call short, in any thread of the client or the server."""

import contextlib
import ctypes
import os
import signal
import threading
import time

import numpy as np
import pytest

import stepwire as sw
from tests.support.sites import REMOTE, RankProcess, fresh_url


def digest_after_training(client):
    # Steps that outgrow a ring and a socket's buffer, so that reads and writes are short too.
    table, rng = client.table("items", 64, optimizer=sw.Adagrad(lr=0.1)), np.random.default_rng(0)
    with table.session() as session:
        for rows in [10, 30_000] * 3:
            keys = rng.integers(40_000, size=rows)
            session.commit(keys, session.pull(keys) + rng.random((rows, 64), np.float32))
    return table.digest()


def train_in_a_storm(_, url, folder):
    """Returns the digest, that of a server recovered from the log, and how many signals went."""
    signal.signal(signal.SIGUSR1, lambda *_: None)
    tgkill, calm, sent = ctypes.CDLL(None).tgkill, threading.Event(), []

    def storm():
        while not calm.is_set():
            for thread in os.listdir("/proc/self/task"):
                sent.append(tgkill(os.getpid(), int(thread), signal.SIGUSR1))
            time.sleep(0.0002)

    digests = []
    with contextlib.ExitStack() as stack:
        stack.callback(calm.set)
        threading.Thread(target=storm).start()
        for work in (digest_after_training, lambda client: client.table("items").digest()):
            with (
                sw.Server(url, data_dir=folder, fsync=True, threads=2) as server,
                sw.connect(server.urls) as client,
            ):
                digests.append(work(client))
    return digests, sent.count(0)


@pytest.mark.parametrize("scheme", REMOTE)
def test_a_storm_of_signals_changes_nothing(client, scheme, tmp_path):
    rank = RankProcess("local://", train_in_a_storm, fresh_url(scheme), tmp_path)
    with contextlib.closing(rank):
        digests, sent = rank.result()
    assert digests == [digest_after_training(client)] * 2
    assert sent > 100
