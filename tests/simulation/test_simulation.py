"""Real clients and servers under faults from a seed. See docs/internals/development.md."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from stepwire.client.checkpoints import _common_snapshot
from stepwire.client.sessions._local import LocalRows
from stepwire.client.sessions._membership import Membership
from stepwire.coordinator._events import Closed, Confirmed, Undid
from stepwire.log._changes import Assigned, Frozen, Happened, LoadPart
from stepwire.server.journal import _losses, _write_ahead_log
from stepwire.server.journal._step_journals import LogJournal
from stepwire.server.requests._change_feed import ChangeFeed
from stepwire.server.shard import _repairs
from stepwire.server.shard._shard import Shard as RealShard
from stepwire.wire import Kind
from stepwire.wire._codes import Op
from tests.simulation.history import KEY_COUNT, WrongRows
from tests.simulation.job import Job
from tests.simulation.life import Life
from tests.simulation.plan import MODES
from tests.simulation.shard import IncompleteJournal, Shard
from tests.simulation.wire import FRAME

REACHED = {
    *MODES,
    *("dropped frame", "dropped reply", "doubled frame", "late frame", "reordered chunks"),
    *("takeover", "death", "leave", "restart", "resize", "abort", "overflow", "greed", "save"),
    *("pause", "compaction", "crash", "crash while compacting", "torn record", "fault in a repair"),
    *("fenced", "session_failed", "not_finite", "out_of_memory", "raw session failed"),
    *("undo", "send again", "partial steps", "chores", "bfloat16", "pulled ahead"),
    *("journal checked", "journal checked in a load"),
    *("follower's delta", "follower killed", "follower lost its leader", "follower at rest"),
}


@pytest.mark.parametrize("first", [0, 500])
def test_every_run_ends_with_the_right_rows(first):
    seen = sum((Job(seed).run().seen for seed in range(first, first + 500)), Counter())
    assert not REACHED - set(seen)


LIVED = {
    *("late", "wipe", "lose_tail", "kill", "undo", "load", "alter", "dropped for a load"),
    *("whole save", "delta", "listing", "digest", "a reader's state_lost"),
    *("state_lost", "half_loaded", "went on after a loss", "follower kept its model"),
}


def test_every_life_shows_its_readers_whole_states_alone():
    seen = sum((Life(seed).run().seen for seed in range(40)), Counter())
    assert not LIVED - set(seen)


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (_common_snapshot, "_check_agree", lambda *_: None),
        (ChangeFeed, "_refusal", lambda _: None),
        (_losses, "_cause_of_loss", lambda _: None),
    ],
)
def test_a_life_notices_a_check_that_is_left_out(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    assert first_failure(AssertionError, range(100), Life)


@pytest.mark.parametrize("seed", [12, 24])
def test_a_seed_replays_in_another_process(seed):
    command = [sys.executable, "-m", "tests.simulation", str(seed)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    trace = [" ".join([f"{time:9.3f}", *map(str, words)]) for time, *words in Job(seed).run().trace]
    assert any("fault" in line for line in trace)
    assert output.splitlines()[: len(trace)] == trace


def test_seeds_replay_whatever_ids_the_servers_draw():
    for seed in range(30):
        assert Job(seed).run().trace == Job(seed).run().trace


def first_failure(kind, seeds, job=Job):
    for seed in seeds:
        try:
            job(seed).run()
        except Exception as failure:
            if isinstance(failure, kind):
                return failure
    raise AssertionError("every run has passed")


class WithoutDuplicateDetection(Job):
    """Each step is renumbered as the one that its server takes next, so none is a repeat."""

    def tamper(self, shard, data):
        _, op, merged, _, table_id, _ = FRAME.unpack_from(data)
        if op != Op.STEP or data[FRAME.size + 40] != Kind.SUBMIT:
            return data
        steps = shard.catalog.with_id(table_id).steps
        rank = int.from_bytes(data[FRAME.size + 16 : FRAME.size + 20], "little")
        step = steps.clock
        if self.plan.mode != "sync" and rank < steps.world:
            step = steps.seat(rank).steps + merged
        return data[: FRAME.size + 8] + step.to_bytes(8, "little") + data[FRAME.size + 16 :]


@pytest.mark.parametrize("mode", ["sync", "async", "half_async", "geo"])
def test_it_notices_when_duplicates_are_applied(mode):
    seeds = range(MODES.index(mode), 500, len(MODES))
    wrong = first_failure(WrongRows, seeds, WithoutDuplicateDetection)
    assert "python -m tests.simulation" in wrong.__notes__[0]


@pytest.mark.parametrize("kind", [Closed, Frozen, Assigned, LoadPart])
def test_it_notices_a_change_that_is_not_journalled(monkeypatch, kind):
    class Forgetful(LogJournal):
        def record(self, change, data):
            if not isinstance(change.event if isinstance(change, Happened) else change, kind):
                super().record(change, data)

    monkeypatch.setattr(_write_ahead_log, "LogJournal", Forgetful)
    assert "its journal has" in str(first_failure(IncompleteJournal, range(300)))


def test_it_notices_when_the_confirmation_by_a_first_chunk_is_not_replayed(monkeypatch):
    def apply(shard, change, data=b"", real=RealShard.apply):
        is_recovering = type(shard._step_writer.journal) is not LogJournal
        if not (is_recovering and isinstance(getattr(change, "event", None), Confirmed)):
            real(shard, change, data)

    monkeypatch.setattr(RealShard, "apply", apply)
    # Without a flush, only the next step's first chunk confirms a step.
    monkeypatch.setattr(Membership, "_confirmation", lambda *_: None)
    assert "undo_session" in str(first_failure(IncompleteJournal, range(300)))


ALL_KEYS = np.arange(KEY_COUNT, dtype=np.uint64)


def leave_the_rows(store):
    pass


def lose_the_slots(store):
    store.undo_step()
    rows = LocalRows(store, store.settings.dim)
    keys = ALL_KEYS[~rows.lacks(ALL_KEYS)]
    store.assign(keys, rows.read(keys), True)


def keep_new_rows(store):
    rows = LocalRows(store, store.settings.dim)
    keys = ALL_KEYS[~rows.lacks(ALL_KEYS)]
    values = rows.read(keys)
    store.undo_step()
    store.assign(keys, values, False)


@pytest.mark.parametrize("undo", [leave_the_rows, lose_the_slots, keep_new_rows])
def test_it_notices_a_broken_undo(monkeypatch, undo):
    def undo_wrongly(table):
        if not table.steps.repair_state.undo_is_skip:
            undo(table.store)
        table.steps.take(Undid())

    monkeypatch.setattr(_repairs, "undo", undo_wrongly)
    monkeypatch.setattr(Shard, "check_journal", lambda _: None)  # The serial run must notice.
    assert first_failure(WrongRows, range(300))
