"""Real clients and servers under faults from a seed. See docs/internals/development.md."""

import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from stepwire.client.sessions._local import LocalRows
from stepwire.log._notes import Happened
from stepwire.server.journal import _write_ahead_log
from stepwire.server.shard import _repairs
from stepwire.server.shard._journal import LogJournal
from stepwire.store._native import NativeStore
from stepwire.wire._codes import Op
from tests.simulation.history import KEY_COUNT, WrongRows
from tests.simulation.job import Job
from tests.simulation.plan import MODES
from tests.simulation.wire import FRAME

REACHED = {
    *MODES,
    *("dropped frame", "dropped reply", "doubled frame", "late frame", "reordered chunks"),
    *("takeover", "death", "leave", "restart", "resize", "abort", "overflow", "greed", "save"),
    *("pause", "compaction", "crash", "crash while compacting", "torn record", "fault in a repair"),
    *("fenced", "session_failed", "not_finite", "out_of_memory", "raw session failed"),
    *("undo", "send again", "partial steps"),
    *("follower's delta", "follower killed", "follower lost its leader", "follower at rest"),
}


@pytest.mark.parametrize("first", [0, 500])
def test_every_run_ends_with_the_right_rows(first):
    seen = sum((Job(seed).run().seen for seed in range(first, first + 500)), Counter())
    assert not REACHED - set(seen)


@pytest.mark.parametrize("seed", [11, 24])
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
        if op != Op.STEP:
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


def test_it_notices_when_closes_are_not_logged(monkeypatch):
    class Forgetful(LogJournal):
        def record(self, note, data=b""):
            if not (isinstance(note, Happened) and type(note.event).__name__ == "Closed"):
                super().record(note, data)

    monkeypatch.setattr(_write_ahead_log, "LogJournal", Forgetful)
    assert "a recovery changed" in str(first_failure(AssertionError, range(200)))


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
    def move(table, *target, real=_repairs._move):
        store = SimpleNamespace(
            undo_step=lambda: undo(table.store), apply_empty_step=table.store.apply_empty_step
        )
        real(
            SimpleNamespace(steps=table.steps, store=store, finish_pulls=table.finish_pulls),
            *target,
        )

    monkeypatch.setattr(_repairs, "NativeStore", NativeStore | SimpleNamespace)
    monkeypatch.setattr(_repairs, "_move", move)
    assert first_failure(WrongRows, range(300))
