import os
import select
import threading
from ctypes import byref, c_int, c_int64

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits, batch, merge
from stepwire.wire import Header, Kind, pack
from tests.coordinator.test_conformance import SCENARIOS
from tests.library import c
from tests.support.sites import PATIENCE, in_thread, raises


def submit(rank, step=0, world=2):
    return pack(Header(session=1, step=step, rank=rank, world=world, dim=1), [7], [[1.0]])


def wait(coordinator, step, seconds=0, session=1):
    return c.result(c.coordinator_wait, coordinator, b"t", session, step, seconds, kind=c_int64)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario["name"])
def test_recorded_scenario(coordinator, scenario):
    def apply(table, keys, grads, header):
        # RecStore's coordinator keeps empty steps to itself, so the recording has none.
        if not header.rows:
            return None
        assert "keys" not in got
        got.update(table=table.decode(), keys=keys.tobytes().hex(), grads=grads.tobytes().hex())
        return b"the store is down" if given.get("fail_apply") else None

    for want in scenario["exchanges"]:
        given = {name: want[name] for name in ("table", "payload", "fail_apply") if name in want}
        got, payload = dict(given), bytes.fromhex(given["payload"])
        try:
            got["committed"] = c.exchange(coordinator, given["table"].encode(), payload, apply)
        except sw.StepwireError as refusal:
            got["error"] = refusal.code
        assert got == want


def test_threads_retry_and_wait_and_each_step_is_applied_once(coordinator):
    applied = []

    def apply(_, keys, grads, header):
        applied.append((header.step, keys, grads))

    def work(rank):
        for step in range(30):
            header = Header(session=1, step=step, rank=rank, world=3, dim=4, divisor=3)
            payload = pack(header, *batch(rank, step, 4, rows=step % 3))
            c.exchange(coordinator, b"t", payload, apply)
            assert wait(coordinator, step, PATIENCE) >= step

    for worker in [in_thread(work, rank) for rank in (0, 1, 2, 0, 1)]:
        worker.result(PATIENCE)
    assert [step for step, *_ in applied] == list(range(30))
    for step, keys, grads in applied:
        want = merge([batch(rank, step, 4, rows=step % 3) for rank in range(3)], 3)
        assert keys.tolist() == list(want)
        assert_same_bits(grads, np.array(list(want.values()), np.float32).ravel())


def test_the_descriptor_tells_of_a_commit_and_of_a_failure(coordinator):
    fd = c.result(c.coordinator_fd, coordinator, kind=c_int)

    def has_news():
        return bool(select.select([fd], [], [], 0)[0] and os.eventfd_read(fd))

    with raises("timeout", "no rank has started session 1"):
        wait(coordinator, 0)
    assert (c.exchange(coordinator, b"t", submit(0)), has_news()) == (-1, False)
    with raises("timeout", r"within 0.01 s, as step 0 awaits rank 1;"):
        wait(coordinator, 0, 0.01)
    assert (c.exchange(coordinator, b"t", submit(1)), has_news(), has_news()) == (0, True, False)

    waiting = in_thread(wait, coordinator, 1, PATIENCE)
    c.coordinator_fail(coordinator, b"t", 1, b"rank 1 has gone")
    assert has_news()
    for refused in (waiting.result, lambda: c.exchange(coordinator, b"t", submit(0, 1))):
        with raises("session_failed", "because rank 1 has gone"):
            refused()
    assert wait(coordinator, 0) == 0  # A step that was applied stays applied.


def test_a_session_that_has_ended_or_never_began(coordinator):
    c.exchange(coordinator, b"t", submit(0, world=1))
    c.exchange(coordinator, b"t", pack(Header(session=1, dim=1, kind=Kind.CLOSE)))
    c.coordinator_fail(coordinator, b"t", 1, b"too late")
    assert wait(coordinator, 0) == 0
    with raises("session_ended"):
        wait(coordinator, 1, PATIENCE)
    c.coordinator_fail(coordinator, b"t", 5, b"its launcher died")
    with raises("session_failed", "its launcher died"):
        wait(coordinator, 0, PATIENCE, session=5)


def test_a_timeout_names_a_few_of_many_ranks(coordinator):
    c.exchange(coordinator, b"t", submit(1, world=2000))
    with raises("timeout", "ranks 0, 2, 3, 4, 5, 6, 7, 8 and 1,991 more"):
        wait(coordinator, 0)


def test_apply_cannot_reenter_its_own_table_and_its_failure_is_final(coordinator):
    def apply(*_):
        with raises("unsupported", "its own table"):
            c.coordinator_fail(coordinator, b"t", 1, b"")
        assert c.exchange(coordinator, b"other", submit(0, world=1)) == 0
        return b"the disk is full"

    with raises("apply_failed", "table 't'.*step 0 .*the disk is full"):
        c.exchange(coordinator, b"t", submit(0, world=1), apply)
    with raises("session_failed", "the disk is full"):
        c.exchange(coordinator, b"t", submit(0, world=1), apply)


def test_held_bytes():
    small = c.result(c.coordinator_create, byref(c.options("coordinator", held_bytes=100)))
    with raises("limit_exceeded", "past 100 bytes"):
        c.exchange(small, b"t", submit(0))
    c.coordinator_destroy(small)


@pytest.mark.parametrize("name", ["it's", "a\nb\x1b[2J\\", "\"'", "é\u202e\x85语😀"], ids=ascii)
def test_a_name_stays_text_in_messages(coordinator, name):
    with pytest.raises(sw.StepwireError) as caught:
        c.exchange(coordinator, name.encode(), submit(0, step=1))
    assert caught.value.message.startswith(f"table {name!r}: ")


def test_a_session_can_be_failed_before_it_starts_while_another_is_live(coordinator):
    c.exchange(coordinator, b"t", submit(0, world=1))
    c.coordinator_fail(coordinator, b"t", 2, b"its rank 1 has gone")
    assert c.exchange(coordinator, b"t", submit(0, 1, world=1)) == 1
    c.exchange(coordinator, b"t", pack(Header(session=1, dim=1, kind=Kind.CLOSE)))
    with raises("session_failed", "its rank 1 has gone"):
        c.exchange(coordinator, b"t", pack(Header(session=2, world=2, dim=1), [7], [[1.0]]))


def test_a_wait_ends_in_time_while_a_step_is_being_applied(coordinator):
    inside, may_end = threading.Event(), threading.Event()

    def apply(*_):
        inside.set()
        may_end.wait(PATIENCE)

    patient = in_thread(wait, coordinator, 0, PATIENCE)  # The table does not exist yet.
    applying = in_thread(c.exchange, coordinator, b"t", submit(0, world=1), apply)
    assert inside.wait(PATIENCE)
    with raises("timeout", "step 0 is being applied"):
        wait(coordinator, 0)
    may_end.set()
    assert applying.result() == patient.result() == 0
