"""`prefetch(ahead=1)` gives what a pull after the next step would, and sends only the changes."""

import threading

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits, rounded
from tests.client.sessions.test_packing import connected, traffic
from tests.client.shards import KEYS, grads, seat, times_out, totals
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, in_thread, raises, until

MANY = np.arange(20_000)


@pytest.fixture
def linked():
    with connected(["tcp"]) as client:
        yield client.table("t", 2, optimizer=sw.SGD(1.0), initializer=sw.Zeros())


def arrived(pending):
    """Waits for the rows that travel before the step."""
    pending._base.wait()
    return pending


@pytest.mark.parametrize("wire", ["float32", "bfloat16"])
@pytest.mark.parametrize("schemes", [["shm"], ["tcp"], ["tcp", "shm"]], ids="+".join)
def test_rows_that_are_stepped_assigned_deleted_or_expire_all_come_anew(schemes, wire):
    rng = np.random.default_rng(0)
    with connected(schemes) as client:
        tables = [client.table(name, dim, evict_after=2) for name, dim in (("a", 3), ("b", 33))]
        with client.session([*tables, client.dense("d", [1.1])], wire=wire) as session:
            for step in range(5):
                keys = {"b": rng.permutation(9000), "a": rng.integers(9000, size=step * 2000)}
                coming = session.prefetch(keys | {"d": None}, ahead=1)
                session.flush()
                tables[0].assign(rng.integers(9000, size=50), np.ones((50, 3)))
                tables[1].delete(rng.integers(9000, size=50))
                stepped = rng.integers(9000, size=3000)
                batches = {t.name: (stepped, rng.random((3000, t.dim))) for t in tables}
                session.submit(batches | {"d": [1.0]})
                pulled = coming.wait()
                for name, rows in client.pull(keys).items():
                    assert_same_bits(pulled[name], rounded(rows, wire))
                assert_same_bits(pulled["d"], client.dense("d").pull())


@pytest.mark.parametrize(("backlog_bytes", "share"), [(1 << 30, 0.1), (1 << 22, 1)])
def test_only_the_changed_rows_travel_again_if_the_server_can_keep_the_others(backlog_bytes, share):
    with connected(["tcp"], limits=sw.Limits(backlog_bytes=backlog_bytes)) as client:
        table = client.table("t", 16)
        with table.session() as session:
            coming, before = arrived(session.prefetch(MANY, ahead=1)), traffic(client)
            session.commit(MANY[::10], np.ones((2000, 16)))
            rows = coming.wait()
            received, sent = traffic(client) - before
        assert_same_bits(rows, table.pull(MANY))
        assert sent == pytest.approx(share * rows.nbytes, rel=0.06)
        assert received == pytest.approx(2000 * 72 + (share == 1) * MANY.nbytes, rel=0.01)


def test_more_prefetches_than_a_server_keeps_are_all_right(linked):
    with seat(linked, 0, 1) as session:
        pulls = [session.prefetch(KEYS[n:], ahead=1) for n in range(25)]
        session.commit(KEYS, grads(2))
        session.commit(KEYS, grads(1))
        assert [totals(each.wait()) for each in pulls] == [{2}] * 25


def test_after_a_restart_all_the_rows_come_again(data):
    with ServerProcess(fresh_url("tcp"), f"--data-dir={data}") as server:
        client = sw.connect(server.url, PATIENCE)
        session = seat(table := client.table("t", 2, optimizer=sw.SGD(1.0)), 0, 1)
        coming = arrived(session.prefetch(KEYS, ahead=1))
    with ServerProcess(server.url, f"--data-dir={data}"), client, session:
        table.assign(KEYS, grads(-5))
        session.commit(KEYS[:1], grads(0)[:1])
        assert totals(coming.wait()) == {5}


def test_it_stays_pending_behind_a_step_that_times_out(linked):
    ours, theirs = seat(linked, 0), seat(linked, 1)
    coming = ours.prefetch(KEYS, ahead=1)
    ours.submit(KEYS, grads(1))
    with times_out(ours, "waiting for rank 1"):
        coming.wait()
    theirs.commit(KEYS, grads(2))
    assert totals(coming.wait()) == {3}


def test_the_advice_of_a_timeout_on_the_early_rows_works():
    with ServerProcess(fresh_url("tcp")) as server, sw.connect(server.url, PATIENCE) as client:
        table = client.table("t", 2, optimizer=sw.SGD(1.0), initializer=sw.Zeros())
        session = seat(table, 0, 1, timeout=PATIENCE)
        with server.frozen(), times_out(session, "can be made again"):
            session.prefetch(np.arange(3_000_000), ahead=1)
        session.pull(KEYS)
        with server.frozen():
            coming = session.prefetch(KEYS, ahead=1)
            with times_out(session, "has not been sent") as late:
                session.commit(KEYS, grads(1))
        assert late.value.pending.wait() is None
        assert (session.commit(KEYS, grads(1)), totals(coming.wait())) == (0, {1})


def test_a_wait_that_no_step_can_end_raises_at_once(linked):
    with seat(linked, 0, 1) as session:
        coming = session.prefetch(KEYS, ahead=1)
        with pytest.raises(RuntimeError, match="after step 0, which this rank has not sent"):
            coming.wait()
        session.commit(KEYS, grads(1))
        assert totals(coming.wait()) == {1}
        left = session.prefetch(KEYS, ahead=1)
    with raises("closed"):
        left.wait()


@pytest.mark.parametrize("ahead", [0, 1])
def test_out_is_borrowed_until_the_prefetch_is_cancelled(linked, ahead):
    with seat(linked, 0, 1) as session:
        coming = session.prefetch(KEYS, out := grads(0), ahead=ahead)
        if ahead:
            with pytest.raises(ValueError, match="overlaps the out of a prefetch"):
                session.commit(KEYS, out)
        coming.cancel()
        out[:] = -4
        session.commit(KEYS, out)
        assert (totals(session), totals(out)) == ({4}, {-4})
        with pytest.raises(RuntimeError, match="cancelled"):
            coming.wait()


def test_no_other_session_may_send_from_its_out_until_its_own_has_ended(linked):
    other = linked.client.table("other", 2).session()
    with linked.session() as session:
        session.prefetch(KEYS, out := grads(0), ahead=1)
        session.flush()
        with pytest.raises(ValueError, match="overlaps the out of a prefetch"):
            other.commit(KEYS, out)
    assert other.commit(KEYS, out) == 0


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async()], ids=repr)
def test_a_cancel_ends_another_threads_wait_with_no_rows(mode):
    with ServerProcess(fresh_url("shm")) as server, sw.connect(server.url, PATIENCE) as client:
        session, began = client.table("t", 2).session(mode=mode), threading.Event()
        with server.frozen():
            coming, real = session.prefetch(KEYS), session._await
            session._await = lambda *arguments: began.set() or real(*arguments)
            waiting = in_thread(coming.wait)
            assert began.wait(PATIENCE)
            coming.cancel()
            with pytest.raises(RuntimeError, match="cancelled"):
                waiting.result()


@pytest.mark.heavy
def test_a_server_frees_the_base_of_a_prefetch_that_was_cancelled(linked):
    with linked.session() as session:
        arrived(session.prefetch(np.arange(1 << 20), ahead=1)).cancel()
        assert linked.client.stats()[0]["scratch_bytes"] > 16 << 20
        until(lambda: linked.client.stats()[0]["scratch_bytes"] < 1 << 20)


@pytest.mark.parametrize(
    ("mode", "ahead", "words"),
    [(sw.Sync(), 2, "ahead"), (sw.Async(), 1, "is for Sync"), (sw.Geo(), 1, "is for Sync")],
)
def test_only_sync_looks_one_step_ahead(client, mode, ahead, words):
    with client.table("t", 2).session(mode=mode) as session, pytest.raises(ValueError, match=words):
        session.prefetch(KEYS, ahead=ahead)
