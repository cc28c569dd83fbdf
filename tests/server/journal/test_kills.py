"""Servers are killed and stopped at random moments, and the job ends with the same bits.

STEPWIRE_KILLS=200 asks for more kills, and STEPWIRE_SEED for other moments.
"""

import contextlib
import itertools
import os
import random
import time

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._processes import ForkedServer, RankProcess
from stepwire.testing._waits import in_thread
from tests.server.journal import jobs
from tests.support.sites import PATIENCE, fresh_url

KILLS = int(os.environ.get("STEPWIRE_KILLS", "12"))
WORLD = 2


def rank_main(client, rank, stop_file, steps=None):
    """Until rank 0 sees the file. It tells the other rank through a table of its own."""
    sessions = [table.session(rank, WORLD) for table in jobs.tables(client)]
    flag = client.table("flag", 1, optimizer=sw.SGD(1), initializer=sw.Zeros()).session(rank, WORLD)
    for count in itertools.count(1):
        jobs.step(sessions, rank)
        stops = count == steps if steps else rank == 0 and stop_file.exists()
        flag.commit([0], np.full((1, 1), stops, np.float32))
        if flag.pull(0)[0]:
            break
    for session in (*sessions, flag):
        session.close()
    return count


def is_compacting(data):
    return sum(name.startswith("log-") for name in os.listdir(data)) > 1


@pytest.mark.timeout(120 + 3 * KILLS)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_job_carries_on_to_the_same_digest(tmp_path, transport):
    chance = random.Random(f"{transport} {os.environ.get('STEPWIRE_SEED', 0)}")
    folders, stop_file = [tmp_path / "a", tmp_path / "b"], tmp_path / "stop"
    with contextlib.ExitStack() as stack:

        def start(shard, url):
            flags = f"--data-dir={folders[shard]}", "--limit=log_bytes=1", "--threads=1"
            return stack.enter_context(ForkedServer(url, *flags))

        servers = [start(shard, fresh_url(transport)) for shard in range(2)]
        urls = [server.url for server in servers]
        client = stack.enter_context(sw.connect(urls, PATIENCE))
        watched = jobs.tables(client)[0]
        ranks = [RankProcess(urls, rank_main, rank, stop_file) for rank in range(WORLD)]
        for rank in ranks:
            stack.callback(rank.close)

        kills = in_compactions = 0
        while kills < KILLS // 2 or not in_compactions:
            shard, deadline = chance.randrange(2), time.monotonic() + PATIENCE
            with servers[chance.randrange(2)].frozen():
                time.sleep(chance.random() / 50)
            acknowledged = watched.step
            time.sleep(chance.random() / 10)
            while kills % 3 == 2 and not is_compacting(folders[shard]):
                assert time.monotonic() < deadline
                time.sleep(0.001)
            servers[shard].kill(), servers[shard].wait()
            kills, in_compactions = kills + 1, in_compactions + is_compacting(folders[shard])
            servers[shard] = start(shard, urls[shard])
            assert watched.step >= acknowledged
        stop_file.touch()
        (steps,) = {rank.result() for rank in ranks}
        found = jobs.state(client)

    with sw.connect("local://") as calm:
        for rank in [in_thread(rank_main, calm, rank, None, steps) for rank in range(WORLD)]:
            rank.result()
        assert found == jobs.state(calm)
    print(f"{kills} kills, {in_compactions} of them in a compaction, over {steps} steps")
