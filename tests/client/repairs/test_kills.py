"""Ranks and servers are killed at random moments, and the job ends as one that had no fault.

STEPWIRE_KILLS=1000 asks for more kills, and STEPWIRE_SEED for other moments.
"""

import contextlib
import os
import random
import signal
import time
from collections import Counter

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._processes import ForkedServer, RankProcess
from stepwire.testing._reference import batch
from tests.server.journal import jobs
from tests.support.sites import PATIENCE, fresh_url, in_thread, until

KILLS = int(os.environ.get("STEPWIRE_KILLS", "30"))
WORLD = 2


def tables(client):
    return [
        *jobs.tables(client),
        client.table("stop", 1, optimizer=sw.SGD(1), initializer=sw.Zeros()),
    ]


def rank_main(client, rank, should_stop):
    """Every gradient depends on every row pulled. Rank 0 stops all ranks through a table."""
    with client.session(model := tables(client), rank, WORLD) as session:
        while True:
            step = session.step
            drawn = {table.name: batch(rank, step, table.dim, 150, 400) for table in model[:2]}
            rows = session.pull({"stop": [0]} | {name: keys for name, (keys, _) in drawn.items()})
            if rows["stop"].item():
                return step
            mixed = np.float32(np.sin(1000 * sum(each.sum(dtype=float) for each in rows.values())))
            batches = {name: (keys, noise + mixed) for name, (keys, noise) in drawn.items()}
            if rank == 0 and should_stop(step):
                batches["stop"] = [0], [[1.0]]
            session.submit(batches)


class FileExists:
    def __init__(self, path):
        self.path = path

    def __call__(self, _):
        return self.path.exists()


def state(client):
    return [(table.step, len(table), table.digest()) for table in tables(client)]


@pytest.mark.timeout(120 + 2 * KILLS)
def test_the_job_ends_with_the_bits_of_one_that_had_no_fault(tmp_path):
    chance, seen = random.Random(os.environ.get("STEPWIRE_SEED", "0")), Counter()
    stop = FileExists(tmp_path / "stop")

    def serve(shard, url):
        flags = f"--data-dir={tmp_path / str(shard)}", "--limit=log_bytes=1", "--threads=1"
        return ForkedServer(url, *flags)

    def launch(rank):
        return RankProcess([server.url for server in servers], rank_main, rank, stop)

    with contextlib.ExitStack() as stack:
        servers, ranks = [serve(0, fresh_url("shm")), serve(1, fresh_url("tcp"))], []
        stack.callback(lambda: [each.__exit__() for each in servers] + [r.close() for r in ranks])
        client = stack.enter_context(sw.connect([server.url for server in servers], PATIENCE))
        watched = tables(client)[0]
        ranks += map(launch, range(WORLD))
        for _ in range(KILLS):
            reached = watched.step
            if chance.random() < 0.7:  # Otherwise the kill may fall in the repair of the last one.
                until(lambda reached=reached: watched.step > reached)
            time.sleep(chance.random() / 50)
            assert all(rank.process.is_alive() or rank.result() for rank in ranks)
            shard, victims = chance.randrange(2), chance.choice([[], [], [0], [1], [0, 1]])
            kills_shard = not victims or chance.random() < 0.4
            with servers[shard].frozen():  # The other shard gets ahead meanwhile.
                time.sleep(chance.random() / 100)
                for rank in victims:
                    ranks[rank].close()
                if kills_shard:
                    os.kill(servers[shard].pid, signal.SIGKILL)
            if kills_shard:
                servers[shard].wait()
                servers[shard] = serve(shard, servers[shard].url)
            clocks = {shard["tables"][0]["clock"] for shard in client.stats()}
            for rank in victims:
                ranks[rank] = launch(rank)
            seen.update(ranks=len(victims), servers=kills_shard, apart=len(clocks) > 1)
            assert watched.step >= reached
        stop.path.touch()
        (steps,) = {rank.result() for rank in ranks}
        found = state(client)

    with sw.connect("local://") as calm:
        for rank in [in_thread(rank_main, calm, r, (steps - 1).__eq__) for r in range(WORLD)]:
            rank.result()
        assert found == state(calm)
    print(f"{dict(seen)} over {steps} steps")
