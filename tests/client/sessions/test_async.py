"""Async: the queue, merging and staleness."""

import numpy as np

import stepwire as sw
from stepwire.testing._reference import assert_same_bits, batch
from tests.client.shards import KEYS, Shards, grads, seat, times_out, totals
from tests.support.sites import ServerProcess, fresh_url, in_thread, raises, until


class Recorder:
    """A plug-in store that notes its steps."""

    def __init__(self):
        self.steps = []

    def open(self, name, dim, settings):
        return 10

    def pull(self, name, keys, initial):
        return np.zeros((len(keys), 2), np.float32)

    def apply(self, name, keys, grads, step, lr):
        self.steps.append((step, lr, grads.tolist()))

    def close(self, name):
        pass


def test_one_rank_gets_the_bits_of_sync(shards):
    client, rows = shards.connect(), []
    for name, mode in (("sync", sw.Sync()), ("async", sw.Async())):
        table = client.table(name, 5, optimizer=sw.Adam(0.1), initializer=sw.Constant(1))
        with table.session(mode=mode) as session:
            for step in range(40):
                session.commit(*batch(0, step, 5), lr=1 / (step + 1))
        rows.append(table.pull(np.arange(50)))
    assert_same_bits(*rows)


def test_a_plug_in_store_gets_the_clock_and_undivided_steps_but_no_geo():
    store = Recorder()
    with sw.Server(fresh_url("shm"), store=store) as server, sw.connect(server.urls) as client:
        table = client.table("items", 2)
        with raises("unsupported", "Geo"):
            table.session(mode=sw.Geo())
        for rank in (1, 0):
            with table.session(rank, 2, "mean", mode=sw.Async()) as session:
                session.commit([7], [[2.0, rank]], lr=rank + 1)
    assert store.steps == [(10, 2, [[2, 1]]), (11, 1, [[2, 0]])]


def test_the_queue_is_bounded_and_is_merged_while_the_rate_stays():
    with ServerProcess(fresh_url("shm")) as server, Shards(0) as shards:
        table = shards.table(shards.connect(server.url))
        with seat(table, 0, 1, mode=sw.Async(merge=3)) as session:
            with server.frozen():
                session.commit(KEYS, grads(1))
                until(lambda: session._outbox._call)
                for step, lr in enumerate([1, 1, 1, 1, 1, 2], 1):
                    assert session.commit(KEYS, grads(2**step), lr) == step
                with times_out(session, "batch for step 7 has not been sent"):
                    session.commit(KEYS, grads(1024))
            assert session.step == 7
        assert (totals(table), table.step) == ({63 + 128}, 4)


def test_a_sum_that_overflows_in_the_sender_fails_the_session(client):
    table = client.table("items", 2)
    session = table.session(mode=sw.Async(merge=2))
    with session._outbox._changed:  # Both are queued before the sender looks.
        for _ in range(2):
            session.commit([5], [[3e38, 0]])
    with raises("not_finite", "key 5"):
        session.close()
    assert table.step == 0


def test_a_rank_waits_while_it_is_too_far_ahead(shards):
    mode, table = sw.Async(staleness=2), shards.table()
    fast, slow = seat(table, 0, 3, mode=mode), seat(shards.table(), 1, 3, mode=mode)
    for _ in range(3):
        fast.commit(KEYS, grads(1))
    fast.flush()
    for call in (lambda: fast.commit(KEYS, grads(64)), lambda: fast.pull(KEYS)):
        with times_out(fast, "rank 1 to catch up") as caught:
            call()
        assert (caught.value.missing, fast.step) == ([1], 3)

    waiting = in_thread(fast.pull, KEYS)
    slow.commit(KEYS, grads(8))
    assert totals(waiting.result()) == {11}
    assert fast.commit(KEYS, grads(1)) == 3
    with times_out(fast):
        fast.commit(KEYS, grads(64))
    waiting = in_thread(lambda: [fast.commit(KEYS, grads(1)) for _ in range(9)])
    slow.close()
    assert waiting.result()[-1] == 12
    fast.close()
    assert totals(table) == {21}


def test_with_no_staleness_every_pull_sees_all_earlier_steps(shards):
    sessions = [seat(shards.table(), rank, 3, mode=sw.Async(2, staleness=0)) for rank in range(3)]

    def run(session):
        with session:
            for step in range(30):
                seen = totals(session)
                assert 3 * step <= min(seen) <= max(seen) <= 3 * step + 2
                session.commit(KEYS, grads(1))

    for rank in [in_thread(run, session) for session in sessions]:
        rank.result()


def test_steps_that_come_during_a_digest_are_applied_after_it(shards):
    table = shards.table()
    table.assign(np.arange(100, 100_000), np.ones((99_900, 2)))

    def run(rank):
        with seat(shards.table(), rank, mode=sw.Async()) as session:
            for _ in range(200):
                session.commit(KEYS, grads(1))

    ranks = [in_thread(run, rank) for rank in range(2)]
    while not all(rank.done() for rank in ranks):
        table.digest()
    assert ([rank.result() for rank in ranks], totals(table)) == ([None] * 2, {400})
