"""Runs the servers of examples/own_server, and the same job on `stepwire serve`."""

import contextlib
import subprocess
import sys

import stepwire as sw
from examples.own_server import train as job
from stepwire.testing._processes import url_to_dial
from stepwire.wire import Header, pack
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
    """The session is raw, as the example's is, since an opened one sums in another order."""
    terms = {
        "session": 1,
        "world": 2,
        "dim": job.DIM,
        "divisor": 2,
        "learning_rate": job.LEARNING_RATE,
    }
    with sw.connect(url, PATIENCE) as client:
        table = client.table("items", job.DIM, optimizer=sw.Adam(job.LEARNING_RATE))
        for step in range(STEPS):
            for rank in range(2):
                keys = job.batch(rank, step)
                header = Header(step=step, rank=rank, **terms)
                client.exchange("items", pack(header, keys, table.pull(keys) - job.TARGETS[keys]))
        return table.digest()
