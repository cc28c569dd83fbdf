"""The cases in which the bare version 1 rules go wrong."""

import os
from pathlib import Path

import numpy as np
import pytest

from stepwire.coordinator import Coordinator
from stepwire.wire import Header, Kind, pack
from tests.support.sites import raises


class Table:
    def __init__(self, **options):
        self.applied = []
        self.coordinator = Coordinator(self.apply, **options)

    def apply(self, table, keys, grads, header):
        self.applied.append(dict(zip(keys.tolist(), grads[:, 0].tolist(), strict=True)))

    def send(self, session, rows=None, **fields):
        rows = rows or {}
        payload = pack(Header(session=session, dim=1, **fields), list(rows), list(rows.values()))
        return self.coordinator.exchange("items", payload)


@pytest.fixture
def table():
    return Table()


def test_a_late_copy_of_step_0_is_not_applied_again(table):
    assert table.send(1, {7: 1.0}) == 0
    assert table.send(1, step=1) == table.send(1, step=1, kind=Kind.CLOSE) == 1
    for _ in ("with no session", "during the next one"):
        with raises("session_ended", "new id"):
            table.send(1, {7: 1.0})
        with raises("session_ended"):
            table.send(1, kind=Kind.ABORT)
        assert table.send(1, kind=Kind.QUERY) == table.send(1, kind=Kind.CLOSE) == 1
        assert table.send(2) == 0
    assert table.applied == [{7: 1.0}]


def test_the_last_1024_ids_are_kept(table):
    for session in range(1, 2501):
        table.send(session)
        table.send(session, kind=Kind.CLOSE)
    for session in range(2501 - 1024, 2501):
        with raises("session_ended"):
            table.send(session)
    with raises("unknown_session"):
        table.send(2500 - 1024, kind=Kind.QUERY)


def test_each_failed_id_keeps_its_own_cause(table):
    for session in range(1, 1501):
        with raises("session_failed"):
            table.send(session, kind=Kind.ABORT, rank=session, world=2000)
    for session in (1501 - 1024, 1024, 1025, 1500):
        with raises("session_failed", f"rank {session} aborted"):
            table.send(session)


def test_a_failed_session_that_outlasts_its_cause_still_says_so(table):
    table.send(1, world=2)
    for session in range(1, 1026):
        with raises("session_failed"):
            table.send(session, world=2, kind=Kind.ABORT)
    with raises("session_failed", "Start a new session"):
        table.send(1, world=2)


def test_a_new_job_replaces_a_failed_session(table):
    table.send(1, {7: 1.0}, world=2)
    with raises("session_failed"):
        table.send(1, world=2, kind=Kind.ABORT)
    with raises("config_mismatch", "has failed; a submit for step 0 starts"):
        table.send(2, step=1)
    assert table.send(2, {8: 2.0}, rank=1, world=2) == -1
    with raises("session_failed", "rank 0 aborted"):
        table.send(1, {7: 1.0}, world=2)
    assert table.send(2, world=2) == 0
    assert table.applied == [{8: 2.0}]


@pytest.mark.parametrize("after_a_failure", [False, True])
def test_an_abort_that_overtakes_the_first_submit(table, after_a_failure):
    if after_a_failure:
        table.send(9, world=2)
        with raises("session_failed"):
            table.send(9, world=2, kind=Kind.ABORT)
    with raises("session_failed"):
        table.send(1, rank=1, world=2, kind=Kind.ABORT)
    with raises("session_failed", "rank 1 aborted"):
        table.send(1, {7: 1.0}, world=2)
    assert table.send(2) == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_chunk_that_is_not_finite_is_not_kept(table, bad):
    table.send(1, {7: 1.0}, world=2)
    for at in range(70):  # In every lane of the widest vector, and in the tail.
        with raises("not_finite", rf"rank 1's .* key {at}\b"):
            table.send(1, dict.fromkeys(range(70), 1.0) | {at: bad}, rank=1, world=2, chunks=2)
    assert table.send(1, {7: 2.0}, rank=1, world=2) == 0
    assert table.applied == [{7: 3.0}]


def test_a_sum_that_overflows_fails_the_session(table):
    table.send(1, {5: 1.0, 7: 3e38}, world=2, divisor=2)
    with raises("not_finite", "key 7 add up"):
        table.send(1, {5: 1.0, 7: 3e38}, rank=1, world=2, divisor=2)
    with raises("session_failed", "key 7 add up"):
        table.send(1, world=2, divisor=2, kind=Kind.QUERY)
    assert table.applied == []


def test_memory_follows_the_bytes_received():
    def mapped_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")

    table = Table()
    before = mapped_bytes()
    for rank in range(200):  # Even a byte for each announced chunk would be 200 MiB.
        assert table.send(1, rank=rank, world=200, chunk=2**20 - 1, chunks=2**20) == -1
    assert mapped_bytes() - before < 16 << 20


def test_held_chunks_are_capped_even_when_empty():
    table = Table(held_bytes=10_000)

    def flood():
        for chunk in range(10_000 // 56):
            table.send(1, chunk=chunk, chunks=2**20)

    with raises("limit_exceeded", "10,000 bytes"):
        flood()
    assert table.send(1, chunks=2**20) == -1  # A retry needs no room.
    with raises("session_failed"):
        table.send(1, kind=Kind.ABORT)
    assert [table.send(2, {7: 1.0}, step=step) for step in range(200)] == list(range(200))


def test_many_ranks(table):
    world = 16_384
    for rank in reversed(range(world)):
        assert table.send(1, {rank % 3: 1.0}, rank=rank, world=world) == (-1 if rank else 0)
    assert [list(step.items()) for step in table.applied] == [
        [(key, len(range(key, world, 3))) for key in range(3)]
    ]


def test_a_disagreement_shows_both_values(table):
    table.send(1, world=2, learning_rate=0.1)
    with raises("config_mismatch", r"learning_rate 0\.2 where the session has 0\.1;"):
        table.send(1, rank=1, world=2, learning_rate=0.2)
