"""The rules of opened sessions, with one shard and with several."""

import numpy as np
import pytest

import stepwire as sw
from stepwire.wire import Header, Kind, pack
from tests.client.shards import (
    KEYS,
    Shards,
    die,
    grads,
    seat,
    times_out,
    totals,
    until_awaited,
    until_unclosed,
)
from tests.support.sites import PATIENCE, in_thread, raises


def test_steps_carry_on_from_the_tables_clock(shards):
    table = shards.table()
    with seat(table, 0, 1) as session:
        assert [session.commit(KEYS, grads(1)), session.commit([], [])] == [0, 1]
    with seat(shards.table(), 0, 1) as session:
        assert session.step == table.step == 2
        assert session.commit(KEYS, grads(2)) == 2
    assert totals(table) == {3}


def test_a_pull_sees_exactly_the_steps_submitted_before_it(shards):
    table, out = shards.table(), np.empty((len(KEYS), 2), np.float32)
    first, second = seat(table, 0), seat(shards.table(), 1)
    keys = KEYS.copy()
    before = first.prefetch(keys)
    keys[:] = 1000  # A prefetch borrows only `out`.
    first.submit(KEYS, grads(1))
    after = first.prefetch(KEYS, out)
    assert totals(second) == {0}
    second.commit(KEYS, grads(2))
    second.submit(KEYS, grads(4))
    first.commit(KEYS, grads(8))
    assert after.wait() is out
    assert (totals(before.wait()), totals(out), totals(second)) == ({0}, {3}, {15})


def test_mean_divides_by_the_world_even_after_a_close(shards):
    table = shards.table()
    first, second = table.session(0, 2), table.session(1, 2)
    second.close()
    first.commit(KEYS, grads(8))
    assert totals(table) == {4}


def test_a_stated_step(shards):
    table = shards.table()
    with seat(table, 0, 1, step=0) as session:
        session.commit(KEYS, grads(1))
        session.commit(KEYS, grads(2))
    for step in (0, 3):
        with raises("step_mismatch", f"committed 2 steps, so rank 0 cannot start at step {step}"):
            seat(table, 0, 1, step=step)
    with seat(table, 0, 1, step=1) as session:
        assert session.commit(KEYS, grads(4)) == 1  # A repeat, which is ignored.
        assert session.commit(KEYS, grads(8)) == 2
    assert totals(table) == {11}


def test_a_refused_open_leaves_the_holder_in_its_seat(shards):
    holder = seat(shards.table(), 0, 1)
    with raises("step_mismatch"):
        seat(shards.table(), 0, 1, step=9)
    assert holder.commit(KEYS, grads(1)) == 0


@pytest.mark.parametrize("other", [{"world": 3}, {"reduce": "mean"}, {"job": "b"}, {"job": None}])
def test_other_terms_replace_only_a_session_with_no_connected_rank(shards, other):
    terms = {"world": 2, "reduce": "sum", "job": "a"}
    client, table = shards.connect(), shards.table()
    shards.table(client).session(0, **terms).submit(KEYS, grads(64))
    until_awaited(table, [1])
    with raises("config_mismatch", r"in use by .*world=2, reduce='sum', job='a'.*table.abort\(\)"):
        table.session(1, **terms | other)
    die(client)
    until_awaited(table, [0, 1])  # Its chunks went with its connection.
    sessions = [table.session(rank, **terms | other) for rank in range((terms | other)["world"])]
    for pending in [session.submit(KEYS, grads(0)) for session in sessions]:
        assert pending.wait() == 0
    assert totals(table) == {0}


def test_the_newest_open_takes_the_seat(shards):
    table = shards.table()
    other, old = seat(table, 1), seat(shards.table(), 0)
    pending = old.submit(KEYS, grads(64))
    until_awaited(table, [1])
    new = seat(shards.table(), 0)
    for attempt in (pending.wait, lambda: old.pull(KEYS), lambda: old.commit(KEYS, grads(64))):
        with raises("fenced", "rank 0's seat") as caught:
            attempt()
        assert isinstance(caught.value, sw.SessionFailed)
    old.close()
    other.submit(KEYS, grads(1))
    assert new.commit(KEYS, grads(2)) == 0
    assert totals(table) == {3}


def test_a_fenced_holder_can_neither_abort_nor_close(shards):
    closing, aborting, new = (seat(shards.table(), 0, 1) for _ in range(3))
    with raises("fenced"):
        closing.close()
    closing.close()
    with pytest.raises(ZeroDivisionError), aborting:
        raise ZeroDivisionError
    assert new.commit(KEYS, grads(1)) == 0


def test_a_holder_is_still_fenced_after_its_successor_has_finished(shards):
    table = shards.table()
    old = seat(table, 0, 1)
    with seat(shards.table(), 0, 1) as new:
        new.commit(KEYS, grads(1))
    with raises("fenced", "same rank"):
        old.commit(KEYS, grads(2))
    assert totals(table) == {1}


def test_the_learning_rate_may_change(shards):
    table = shards.table()
    first, second = seat(table, 0), seat(table, 1)
    for lr in (2, None, 0, 0.5):
        first.submit(KEYS, grads(1), lr=lr)
        second.commit(KEYS, grads(3), lr=lr)
    assert totals(table) == {14}


def test_ranks_must_agree_on_the_learning_rate(shards):
    table = shards.table()
    first, second = seat(table, 0), seat(shards.table(), 1)
    pending = first.submit(KEYS, grads(1), lr=0.25)
    until_awaited(table, [1])
    says = r"rank 1 sent learning_rate 0\.5 where the session has 0\.25"
    with raises("config_mismatch", says):
        second.commit(KEYS, grads(1), lr=0.5)
    with raises("session_failed", says):
        pending.wait()
    assert table.step == 0


def test_a_close_completes_a_step(shards):
    table = shards.table()
    first, second = seat(table, 0), seat(shards.table(), 1)
    pending = first.submit(KEYS, grads(1))
    until_awaited(table, [1])
    second.close()
    assert [pending.wait(), first.commit(KEYS, grads(2))] == [0, 1]
    with raises("closed", r"table.session\(\)"):
        second.commit(KEYS, grads(4))
    with raises("closed"):
        second.pull(KEYS)
    assert totals(table) == {3}


def test_a_close_waits_for_the_pending_step(shards):
    table = shards.table()
    first, second = seat(table, 0), seat(shards.table(), 1)
    first.submit(KEYS, grads(1))
    with times_out(first, "step 0") as caught:
        first.close()
    second.commit(KEYS, grads(2))
    assert caught.value.pending.wait(PATIENCE) == 0
    assert totals(table) == {3}


def test_a_close_waits_until_every_seat_has_been_taken(shards):
    table = shards.table()
    first = seat(table, 0, 3)
    with times_out(first, "close .* waiting for ranks 1, 2 to open") as caught:
        first.close()
    assert caught.value.missing == [1, 2]
    closing = in_thread(seat(shards.table(), 1, 3).close)
    until_unclosed(table, [2])
    assert not closing.done()
    with seat(table, 2, 3) as last:
        closing.result(PATIENCE)
        first.close()
        assert last.commit(KEYS, grads(1)) == 0


def test_the_client_that_closed_waits_for_the_next_session(shards):
    mine, theirs = shards.table(), shards.table()
    first, second = seat(mine, 0), seat(theirs, 1)
    first.close()
    with raises("timeout", "open .* waiting for rank 1 to close"):
        seat(mine, 0, timeout=0.02)
    opening = in_thread(seat, mine, 0)
    assert [second.commit(KEYS, grads(1)) for _ in range(3)] == [0, 1, 2]
    assert not opening.done()
    second.close()
    opening.result(PATIENCE).submit(KEYS, grads(4))
    assert seat(theirs, 1).commit(KEYS, grads(8)) == 3
    assert totals(mine) == {15}


def test_another_client_retakes_a_closed_seat(shards):
    table = shards.table()
    first, second = seat(shards.table(), 0), seat(table, 1)
    first.close()
    second.commit(KEYS, grads(1))
    again = seat(shards.table(), 0)
    second.submit(KEYS, grads(2))
    until_awaited(table, [0])
    assert again.commit(KEYS, grads(4)) == 1
    assert totals(table) == {7}


def test_epochs_of_unequal_length_lose_no_batch(shards):
    def work(table, rank):
        for epoch in range(12):
            with seat(table, rank, 3) as session:
                for _ in range((rank + epoch) % 3):
                    session.submit(KEYS, grads(100**rank))

    for worker in [in_thread(work, shards.table(), rank) for rank in range(3)]:
        worker.result(PATIENCE)
    assert (totals(shards.table()), shards.table().step) == ({121212}, 24)


def test_mistakes_use_up_no_step(shards):
    table, spoilt = shards.table(), grads(64)
    spoilt[17, 1] = np.nan
    with seat(table, 0, 1) as session:
        session.submit(KEYS, grads(1))
        with raises("not_finite", "key 17 .* still open") as caught:
            session.commit(KEYS, spoilt)
        assert not isinstance(caught.value, sw.SessionFailed)
        with pytest.raises(ValueError, match="shape"):
            session.commit(KEYS[1:], grads(64))
        with pytest.raises(ValueError, match="lr"):
            session.commit(KEYS, grads(64), lr=-1)
        assert session.commit(KEYS, grads(2)) == 1
    assert totals(table) == {3}


def test_a_loop_that_skips_bad_batches_stops_when_the_session_has_failed(shards):
    session = seat(shards.table(), 0, 1)
    with raises("not_finite", "key 7 add up") as caught:
        session.commit([7, 7], np.full((2, 2), 3e38))
    assert isinstance(caught.value, sw.SessionFailed)
    with raises("session_failed", "key 7 add up"):
        session.commit(KEYS, grads(1))


@pytest.mark.parametrize("count", [1, 3])
def test_a_submit_refused_by_one_shard_aborts_them_all(count):
    with Shards(count, held_bytes=4096) as shards:
        table = shards.table()
        first, second = seat(shards.table(), 0), seat(table, 1)
        with raises("limit_exceeded", "held_bytes"):
            first.commit(np.arange(1000), np.ones((1000, 2)))
        until_awaited(table, [])
        with raises("session_failed", "held_bytes"):
            second.pull(KEYS)
        with raises("session_failed"):
            first.commit(KEYS, grads(1))
        assert table.step == 0


def test_a_timeout_keeps_the_step(shards):
    table = shards.table()
    first = seat(table, 0, 3)
    with times_out(first, r"step 0 .* shard 0 \(shm://.* ranks 1, 2 to submit") as caught:
        first.commit(KEYS, grads(1))
    assert isinstance(caught.value, TimeoutError)
    assert caught.value.missing == [1, 2]
    for again in (first.commit, first.submit):
        with raises("step_pending", "step 0") as refused:
            again(KEYS, grads(1))
        assert refused.value.pending is caught.value.pending
    seat(table, 2, 3).submit(KEYS, grads(2))
    until_awaited(table, [1])
    with raises("timeout", "rank 1 to submit"):
        caught.value.pending.wait(0)
    seat(table, 1, 3).commit(KEYS, grads(4))
    with raises("step_pending"):  # Applied, but the caller has not been told.
        first.commit(KEYS, grads(1))
    assert caught.value.pending.wait() == 0
    assert first.submit(KEYS, grads(8)).step == 1
    assert totals(table) == {7}
    die(table.client)  # A close would wait for step 1.


def test_a_timeout_before_a_batch_is_sent_says_so(shards):
    table = shards.table()
    first, second = seat(table, 0), seat(table, 1)
    first.submit(KEYS, grads(1))
    with times_out(first, "batch for step 1 has not been sent") as caught:
        first.submit(KEYS, grads(2))
    assert (first.step, caught.value.pending.step) == (1, 0)
    second.commit(KEYS, grads(4))
    caught.value.pending.wait()
    first.submit(KEYS, grads(2))
    second.commit(KEYS, grads(8))
    assert totals(table) == {15}


def test_an_answer_that_comes_while_asking_who_is_awaited_counts(client):
    session = client.table("items", 2).session()
    assert [session.submit(KEYS, grads(1)).wait(0) for _ in range(100)] == list(range(100))


def test_a_pull_that_timed_out_can_be_asked_again(shards):
    table, out = shards.table(), np.full((len(KEYS), 2), -1, np.float32)
    first, second = seat(table, 0), seat(table, 1)
    first.submit(KEYS, grads(1))
    with times_out(first, "rank 1"):
        first.pull(KEYS, out)
    with raises("step_pending"):
        first.submit(KEYS, grads(64))
    second.commit(KEYS, grads(2))
    assert totals(first) == {3}
    assert totals(out) == {-1}  # The late reply is not written to an array that we gave back.
    assert first.submit(KEYS, grads(4)).step == 1
    second.close()


def test_leaving_by_an_exception_tells_the_others_who_and_why(shards):
    table = shards.table()
    waiting = in_thread(seat(table, 0, 3).commit, KEYS, grads(1))
    until_awaited(table, [1, 2])
    with pytest.raises(OSError, match="no data"), seat(shards.table(), 2, 3) as session:
        raise OSError("no data \udc80" + "!" * 5000)
    with raises("session_failed", "rank 2 aborted it: OSError: no data"):
        waiting.result(PATIENCE)
    with raises("session_failed", "this rank aborted it"):
        session.pull(KEYS)
    assert seat(table, 0, 1).commit(KEYS, grads(2)) == 0  # A failed session is always replaced.
    assert totals(table) == {2}


def test_table_abort_ends_any_session_and_keeps_its_steps(shards):
    table = shards.table()
    table.abort()
    first, second = seat(shards.table(), 0), seat(shards.table(), 1)
    applied = first.submit(KEYS, grads(1))
    second.commit(KEYS, grads(2))
    lost = second.submit(KEYS, grads(4))
    table.abort()
    assert applied.wait() == 0
    for attempt in (lost.wait, lost.wait, first.close):
        with raises("session_failed", r"table.abort\(\) was called"):
            attempt()
    assert (totals(table), table.step) == ({3}, 1)


def test_a_refusal_that_nobody_has_seen_is_not_taken_for_success(shards):
    table = shards.table()
    session = seat(table, 0)
    step, rows = session.submit(KEYS, grads(1)), session.prefetch(KEYS)
    table.abort()
    assert table.step == 0  # Its reply follows the refusals, so they have been read.
    with pytest.raises(ZeroDivisionError), session:
        raise ZeroDivisionError
    for pending in (step, rows):
        with raises("session_failed"):
            pending.wait()


def test_raw_and_opened_sessions_share_the_clock_but_not_the_table(client):
    table = client.table("items", 2, optimizer=sw.SGD(1.0), initializer=sw.Zeros())

    def raw(session, *rows, **fields):
        header = Header(session=session, dim=2, learning_rate=1, **fields)
        return client.exchange("items", pack(header, *rows))

    assert raw(1, KEYS, grads(1)) == 0
    with raises("config_mismatch", "raw session 1"):
        table.session()
    raw(1, kind=Kind.CLOSE)
    with table.session() as session:
        with raises("config_mismatch", "opened session"):
            raw(2, KEYS, grads(64))
        assert session.commit(KEYS, grads(2)) == 1
    assert raw(2, KEYS, grads(4)) == 0
    table.abort()
    with raises("session_failed", r"table.abort\(\)"):
        raw(2, step=1)
    assert (table.session().step, totals(table)) == (3, {7})
