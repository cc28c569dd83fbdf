"""Runs the servers of examples/own_server, and the same job on `stepwire serve`."""

import contextlib
import subprocess
import sys

import stepwire as sw
from examples.own_server import train as job
from stepwire.testing._processes import url_to_dial
from tests.library.building import ROOT
from tests.support.sites import PATIENCE, in_thread

FOLDER = ROOT / "examples/own_server"
IN_PYTHON = [sys.executable, FOLDER / "server.py"]
STEPS = 20


@contextlib.contextmanager
def serving(command, url):
    """Gives the server's process and the URL to dial."""
    with subprocess.Popen([*command, url], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, url_to_dial(url, server.stdout.readline().split()[-1])
        finally:
            server.kill()


def digests_of_a_job(url):
    ranks = [in_thread(job.train, url, rank, 2, STEPS) for rank in range(2)]
    return {rank.result(PATIENCE) for rank in ranks}


def digest_on_our_server(url):
    def train(rank):
        with table.session(rank, 2) as session:
            for step in range(STEPS):
                keys = job.batch(rank, step)
                session.commit(keys, session.pull(keys) - job.TARGETS[keys])

    with sw.connect(url, PATIENCE) as client:
        table = client.table("items", job.DIM, optimizer=sw.Adam(job.LEARNING_RATE))
        for rank in [in_thread(train, rank) for rank in range(2)]:
            rank.result(PATIENCE)
        return table.digest()
