"""Pulls into `client.empty` that wait for another rank, for real verbs and for the stand-in."""

import contextlib
import os

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits
from tests.support.sites import PATIENCE, in_thread

KEYS, DIM = np.arange(200), 200


@contextlib.contextmanager
def waiting_pull(url, name):
    """Gives a client, its pull, the pull's array, and a function that has the server answer."""
    with sw.connect(url, PATIENCE) as client, sw.connect(url, PATIENCE) as other:
        table = client.table(name, DIM, optimizer=sw.SGD(1.0), initializer=sw.Zeros())
        opening = in_thread(other.table(name).session, 1, 2, "sum")
        first, second = table.session(0, 2, "sum"), opening.result()
        rows = client.empty((len(KEYS), DIM))
        rows[:] = 7
        first.submit(KEYS[:1], np.zeros((1, DIM), np.float32))
        pull = first.prefetch(KEYS, rows)
        assert table.step == 0  # The server has the pull, since this came after it.

        def answer():
            second.commit(KEYS, np.ones_like(rows))
            second.pull(KEYS)  # The server has begun the other pull before this one.

        yield client, pull, rows, answer


def check_that_a_place_ends_with_its_call(url, is_open):
    """`is_open()` says whether the card may write to some array."""
    with waiting_pull(url, "answered") as (_, pull, rows, answer):
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        with pytest.raises(sw.StepTimeout):
            pull.wait(0.01)
        assert is_open()  # The array is still borrowed, since the wait can be repeated.
        answer()
        assert pull.wait() is rows
        assert not is_open()
        assert (rows == -1).all()
    with waiting_pull(url, "cancelled") as (client, pull, rows, answer):
        assert is_open()
        pull.cancel()
        assert not is_open()
        answer()
        want = client.table("cancelled").pull(KEYS)
        assert (rows == 7).all()
        assert_same_bits(client.table("cancelled").pull(KEYS, rows), want)
