"""The asynchronous modes go on by themselves when their servers are killed."""

import contextlib
import threading

import numpy as np
import pytest

import stepwire as sw
from tests.client.shards import KEYS, grads, totals
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, in_thread, until


@pytest.mark.parametrize("mode", [sw.Async(3, 2), sw.HalfAsync(2), sw.Geo(3)], ids=repr)
def test_killed_servers_lose_and_double_no_batch(tmp_path, mode):
    urls, enough = [fresh_url("shm") for _ in range(2)], threading.Event()

    def serve(shard):
        process = ServerProcess(urls[shard], "--data-dir", str(tmp_path / str(shard)))
        return stack.enter_context(process)

    def connect():
        client = stack.enter_context(sw.connect(urls, PATIENCE))
        return client.table("items", 2, optimizer=sw.SGD(1.0), initializer=sw.Zeros())

    def train(session):
        batches = 0
        while not enough.wait(0.001):
            session.pull(KEYS)
            session.commit(KEYS, grads(2))
            batches += 1
        session.finish_thread()
        return batches

    def run(table, rank):
        with table.session(rank, 2, mode=mode) as session:
            threads = [in_thread(train, session) for _ in range(getattr(mode, "threads", 1))]
            return sum(thread.result() for thread in threads)

    with contextlib.ExitStack() as stack:
        stack.callback(enough.set)
        servers = [serve(shard) for shard in range(2)]
        table, ranks = connect(), [in_thread(run, connect(), rank) for rank in range(2)]
        for shard in (0, 1, None):
            until(lambda goal=table.step + 20: table.step >= goal)
            if shard is not None:
                servers[shard].kill()
                servers[shard].wait()
                serve(shard)
        enough.set()
        batches = sum(rank.result() for rank in ranks)
        assert totals(table) == {np.float32(batches * (1 if isinstance(mode, sw.Geo) else 2))}
