"""HalfAsync: the barrier of a rank's threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stepwire as sw
from tests.client.shards import KEYS, grads, seat, times_out, totals
from tests.support.sites import in_thread, raises


def test_threads_share_each_step_and_one_that_ends_lowers_the_barrier(shards):
    table = shards.table()

    def run(batches):
        seen = []
        for _ in range(batches):
            seen.append((session.commit(KEYS, grads(1)), *totals(session)))
        return seen

    with seat(table, 0, mode=sw.HalfAsync(3)) as session:
        threads = [in_thread(run, batches) for batches in (1, 2, 4)]
        seen = [thread.result() for thread in threads]
    whole = [(0, 3), (1, 5), (2, 6), (3, 7)]
    assert (seen, table.step) == ([whole[:1], whole[:2], whole], 4)


def test_a_pool_can_run_epoch_after_epoch(shards):
    table, together = shards.table(), threading.Barrier(3)

    def run(batches):
        together.wait()
        for _ in range(batches):
            session.commit(KEYS, grads(1))
        session.finish_thread()

    with seat(table, 0, 1, mode=sw.HalfAsync(3)) as session, ThreadPoolExecutor(3) as pool:
        for _ in range(4):
            list(pool.map(run, (0, 5, 2)))
    assert (totals(table), table.step) == ({28}, 20)


def test_a_missing_thread_is_named_and_the_batch_stays_pending(shards):
    table = shards.table()
    with seat(table, 0, 1, mode=sw.HalfAsync(2)) as session:
        with times_out(session, "1 of rank 0's 2 threads") as caught:
            session.commit(KEYS, grads(1))
        with raises("step_pending"):
            session.commit(KEYS, grads(1))
        with pytest.raises(ValueError, match="must agree"):
            in_thread(session.commit, KEYS, grads(64), 0.5).result()
        assert in_thread(session.commit, KEYS, grads(2)).result() == caught.value.pending.wait()
        assert session.commit(KEYS, grads(4)) == 1
    assert totals(table) == {7}


def test_a_thread_that_submits_and_ends_counts_once(shards):
    table = shards.table()
    with seat(table, 0, 1, mode=sw.HalfAsync(2)) as session:
        thread = threading.Thread(target=session.submit, args=(KEYS, grads(1)))
        thread.start()
        thread.join()
        assert session.commit(KEYS, grads(2)) == 0
    assert (totals(table), table.step) == ({3}, 1)


def test_close_sends_the_batches_that_wait_for_other_threads(shards):
    table = shards.table()
    with seat(table, 0, 1, mode=sw.HalfAsync(4)) as session:
        pending = session.submit(KEYS, grads(1))
    assert (pending.wait(), totals(table)) == (0, {1})


def test_an_abort_frees_the_threads_at_the_barrier(shards):
    session = seat(shards.table(), 0, 1, mode=sw.HalfAsync(3))
    waiting = in_thread(session.commit, KEYS, grads(1))
    with pytest.raises(KeyError), session:
        raise KeyError("batch")
    with raises("session_failed", "KeyError"):
        waiting.result()
