"""The durable store's server is killed in the midst of a job."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

import stepwire as sw
from tests.client.shards import KEYS, grads, seat, totals
from tests.support.sites import PATIENCE, fresh_url, in_thread, until

EXAMPLE = Path(__file__).parents[2] / "examples/sqlite_store.py"


@contextlib.contextmanager
def killed_afterwards(*arguments):
    with subprocess.Popen([sys.executable, EXAMPLE, *arguments], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline().startswith(b"listening on")
            yield
        finally:
            server.kill()


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async()], ids=repr)
def test_every_step_is_applied_once(tmp_path, mode):
    url, counts, stopping = fresh_url("shm"), [0, 0], []

    def rank(number):
        with (
            sw.connect(url, PATIENCE) as client,
            seat(client.table("items", 2, optimizer=sw.SGD(1)), number, mode=mode) as session,
        ):
            while not stopping:
                session.commit(KEYS, grads(1 + 2000 * number))
                counts[number] += 1

    ranks = [in_thread(rank, number) for number in range(2)]
    for _ in range(4):
        with killed_afterwards(tmp_path / "rows.db", url):
            goal = min(counts) + 5
            until(lambda goal=goal: min(counts) > goal)
    stopping.append(True)
    with killed_afterwards(tmp_path / "rows.db", url), sw.connect(url, PATIENCE) as client:
        for each in ranks:
            each.result()
        table = client.table("items")
        assert totals(table) == {counts[0] + 2001 * counts[1]}
        table.assign([-1, 0], [[1, 1], [1, 1]], replace=False)
        table.delete([1, 2])
        assert (len(table), table.pull(-1)[0]) == (len(KEYS) - 1, 1)
