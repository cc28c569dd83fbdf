"""What Async, HalfAsync and Geo have in common."""

import contextlib
import gc
import os
import threading

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._peers import Relay
from tests.client.shards import KEYS, Shards, die, grads, seat, status, statuses, times_out, totals
from tests.support.sites import ServerProcess, fresh_url, in_thread, raises, until

MODES = [sw.Async(), sw.Async(merge=4), sw.HalfAsync(1), sw.Geo(every=3)]
every_mode = pytest.mark.parametrize("mode", MODES, ids=repr)


def scale(mode, world):
    """Geo divides by the world, and the others do not."""
    return world if isinstance(mode, sw.Geo) else 1


def relayed(shards):
    relay = shards.enter_context(contextlib.closing(Relay(shards.urls[-1])))
    return relay, shards.connect([*shards.urls[:-1], relay.url])


@every_mode
def test_ranks_never_wait_for_each_other_to_open_or_close(shards, mode):
    table = shards.table()
    for rank in (1, 0):
        with table.session(rank, 2, mode=mode) as session:
            steps = [session.commit(KEYS, grads(scale(mode, 2))) for _ in range(7)]
            assert (steps, session.step) == (list(range(7)), 7)
    assert totals(table) == {14}
    assert [each.session for each in statuses(table)] == [None] * len(shards.urls)
    assert table.session(0, 2, mode=mode).step == 0


@every_mode
def test_ranks_at_once_lose_and_double_nothing(shards, mode):
    def run(table, rank):
        with seat(table, rank, 4, mode=mode) as session:
            for _ in range(50):
                session.pull(KEYS)
                session.commit(KEYS, grads(scale(mode, 4) * 64**rank / 64))

    for rank in [in_thread(run, shards.table(), rank) for rank in range(3)]:
        rank.result()
    assert totals(shards.table()) == {50 / 64 + 50 + 50 * 64}


@every_mode
def test_the_arrays_are_free_when_a_step_is_taken(shards, mode):
    table, keys, values = shards.table(), KEYS.copy(), grads(1)
    with seat(table, 0, 1, mode=mode) as session:
        pending = session.submit(keys, values)
        keys[:], values[:] = 99, 5
        assert (pending.wait(), totals(table), len(table)) == (0, {1}, len(KEYS))
        session.commit([], [])
        session.commit(KEYS, grads(2))
        session.flush()
        assert totals(table) == totals(session) == totals(session.prefetch(KEYS).wait()) == {3}


@every_mode
def test_mistakes_use_up_no_step(client, mode):
    with client.table("items", 2).session(mode=mode) as session:
        with raises("not_finite"):
            session.commit([1], [[0, np.nan]])
        with pytest.raises(ValueError, match="shape"):
            session.commit([1], [[0.0]])
        with pytest.raises(ValueError, match="lr"):
            session.commit([1], [[0.0, 0.0]], lr=-1)
        out = np.empty((2, 1, 2), np.float32)
        assert session.pull([["a"], ["b"]], out) is out
        assert session.commit([["a"], ["b"]], out) == 0
    with raises("closed"):
        session.commit([], [])


@every_mode
@pytest.mark.parametrize("direction", ["up", "down"])
def test_lost_connections_lose_and_double_nothing(shards, mode, direction):
    relay, client = relayed(shards)
    with seat(shards.table(client), 0, 1, mode=mode) as session:
        for step in range(12):
            if step % 4 == 0:
                session.flush()
                relay.cut_after(direction, 9 * step)
            session.commit(KEYS, grads(2**step))
    assert relay.cuts
    assert totals(shards.table()) == {2**12 - 1}


@every_mode
def test_a_successor_goes_on_at_the_seats_step_and_fences_the_last_holder(shards, mode):
    table = shards.table()
    old = seat(shards.table(), 0, 1, mode=mode)
    for step in range(4):
        old.commit(KEYS, grads(2**step))
    old.flush()
    with raises("step_mismatch", "has had 4 steps"):
        seat(table, 0, 1, mode=mode, step=5)
    with seat(table, 0, 1, mode=mode, step=2) as new:
        with raises("fenced"):
            old.submit(KEYS, grads(1024)).wait()
        for step in range(new.step, 7):
            new.commit(KEYS, grads(2**step))
    assert totals(table) == {127}


@pytest.mark.parametrize("every", [3, 5])
def test_a_successor_levels_shards_that_are_several_steps_apart(every):
    with Shards(3) as shards:
        relay, client = relayed(shards)
        table, victim = shards.table(), seat(shards.table(client), 0, 1, mode=sw.Geo(4))
        for step in range(3):
            victim.commit(KEYS, grads(2**step))
        relay.close()
        victim.commit(KEYS, grads(8))
        until(lambda: [each.clock for each in statuses(table)] == [1, 1, 0])
        die(client)
        with seat(table, 0, 1, mode=sw.Geo(every)) as successor:
            for step in range(successor.step, 9):
                successor.commit(KEYS, grads(2**step))
        assert totals(table) == {511}


@pytest.mark.parametrize("apart", [1, 3])
def test_sync_levels_the_shards_that_an_asynchronous_job_left_apart(apart):
    with Shards(3) as shards:
        table = shards.table()
        for n in range(apart):
            relay, client = relayed(shards)
            victim = seat(shards.table(client), n, apart, mode=sw.Async())
            relay.close()
            victim.commit([], [])
            until(lambda n=n: [each.clock for each in statuses(table)] == [n + 1, n + 1, 0])
            die(client)
        table.abort()
        first, second = seat(table, 0), seat(shards.table(), 1)
        pending = first.submit(KEYS, grads(1))
        assert second.commit(KEYS, grads(2)) == pending.wait() == apart
        assert (totals(table), table.step) == ({3}, apart + 1)


def test_a_seat_that_outlived_its_session_on_one_shard_counts_afresh():
    with Shards(2) as shards:
        relay, client = relayed(shards)
        table, victim = shards.table(), seat(shards.table(client), 0, 1, mode=sw.Async())
        victim.submit(KEYS, grads(1)).wait()
        relay.close()
        with times_out(victim, code="unreachable", seconds=0.2):
            victim.close()
        until(lambda: status(table, 0).session is None)
        die(client)
        with seat(table, 0, 1, mode=sw.Async()) as successor:
            assert successor.commit(KEYS, grads(2)) == 0
        assert totals(table) == {3}


@every_mode
def test_a_rank_that_opens_again_goes_on_without_waiting(shards, mode):
    table = shards.table()
    for epoch in range(3):
        with seat(table, 0, mode=mode) as session:
            assert session.commit(KEYS, grads(scale(mode, 2))) == epoch
    assert (totals(table), table.step) == ({3}, 3)


@every_mode
@pytest.mark.parametrize("call", ["pull", "commit", "flush", "close"])
def test_a_failure_in_the_background_surfaces_at_the_next_call(mode, call):
    with Shards(2, held_bytes=4096) as shards:
        table = shards.table()
        session, other = seat(table, 0, mode=mode), seat(shards.table(), 1, mode=mode)
        session.submit(np.arange(5000), np.ones((5000, 2)))
        for _ in range(2 * isinstance(mode, sw.Geo)):
            session.submit([], [])
        until(lambda: all(each.session is None for each in statuses(table)))
        until(lambda: session._end)
        arguments = {"pull": [KEYS], "commit": [KEYS, grads(1)]}.get(call, [])
        with raises("limit_exceeded", "held_bytes"):
            getattr(session, call)(*arguments)
        with raises("session_failed", "held_bytes"):
            session.commit(KEYS, grads(1))
        session.close()
        with raises("session_failed", "held_bytes"):
            other.pull(KEYS)


@every_mode
def test_an_exception_aborts_the_other_ranks(shards, mode):
    other = seat(shards.table(), 1, mode=mode)
    with pytest.raises(KeyError), seat(shards.table(), 0, mode=mode):
        raise KeyError("batch")
    with raises("session_failed", "rank 0 aborted it: KeyError"):
        other.submit(KEYS, grads(1)).wait()


def test_a_timeout_in_the_background_surfaces_once_and_loses_nothing():
    with ServerProcess(fresh_url("shm")) as server, Shards(0) as shards:
        table = shards.table(shards.connect(server.url))
        with seat(table, 0, 1, mode=sw.Async()) as session:
            session._outbox._timeout = 0.05
            with server.frozen():
                session.commit(KEYS, grads(1))
                until(lambda: session._outbox._late)
                session._outbox._timeout = session._timeout
                with raises("timeout", "step 0 .* has done nothing") as caught:
                    session.commit(KEYS, grads(2))
            assert (caught.value.pending.wait(), session.commit(KEYS, grads(2))) == (0, 1)
        assert totals(table) == {3}


def test_the_job_defaults_to_the_environments(client, monkeypatch):
    table = client.table("items", 2)
    monkeypatch.setenv("STEPWIRE_JOB", "x" * 5000)
    with pytest.raises(ValueError, match="STEPWIRE_JOB"):
        table.session()
    monkeypatch.setenv("STEPWIRE_JOB", "nightly")
    with table.session(0, 2):
        monkeypatch.setenv("STEPWIRE_JOB", "")
        with raises("config_mismatch", "nightly"):
            table.session(1, 2)
        table.session(1, 2, job="nightly").close()


def test_other_terms_are_refused(client):
    table = client.table("items", 2)
    with table.session(0, 2, mode=sw.Async(staleness=1)):
        for mode in (None, sw.Async(), sw.Geo(), sw.HalfAsync(1)):
            with raises("config_mismatch", "mode async, staleness=1"):
                table.session(1, 2, mode=mode)
        table.session(1, 2, mode=sw.Async(merge=9, staleness=1)).close()


@pytest.mark.parametrize("mode", [*MODES, sw.Sync()], ids=repr)
def test_dense_parameters_take_every_mode(shards, mode):
    dense = shards.connect().dense("layer", np.ones((50, 70)), optimizer=sw.SGD(0.5))
    with dense.session(mode=mode) as session:
        for _ in range(5):
            session.commit(np.ones((50, 70)))
        session.flush()
        assert (session.pull() == -1.5).all()
        session.finish_thread()
    assert (dense.pull() == -1.5).all()


@every_mode
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_raises_and_leaves_the_parents_queue_alone(shards, mode):
    table = shards.table()
    with seat(table, 0, 1, mode=mode) as session:
        session.commit(KEYS, grads(1))
        if not (child := os.fork()):
            try:
                for call in (session.flush, lambda: session.commit(KEYS, grads(64))):
                    with raises("forked"):
                        call()
                session.close()
                with pytest.raises(KeyError), table.client, session:
                    raise KeyError
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        session.commit(KEYS, grads(2))
    assert totals(table) == {3}


def test_a_dropped_session_leaves_no_thread(client):
    client.table("items", 2).session(mode=sw.Async()).commit([1], [[1.0, 1.0]])
    gc.collect()
    until(lambda: all(each.name != "stepwire-sender" for each in threading.enumerate()))
    assert client.table("items").step == 1


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: sw.Async(merge=0), ValueError),
        (lambda: sw.Async(merge=2**16 + 1), ValueError),
        (lambda: sw.Async(staleness=-1), ValueError),
        (lambda: sw.HalfAsync(threads=1.5), TypeError),
        (lambda: sw.Geo(every=0), ValueError),
        (lambda: sw.Geo(max_rows=0), ValueError),
        (lambda: sw.Async, TypeError),
        (lambda: "async", TypeError),
    ],
)
def test_wrong_modes_are_refused(client, make, kind):
    with pytest.raises(kind, match="must be"):
        client.table("items", 2).session(mode=make())
