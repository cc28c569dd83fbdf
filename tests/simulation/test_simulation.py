"""Real servers under faults that come from a seed. docs/development.md says how to run more."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from stepwire.coordinator._events import Seated
from stepwire.server._journal import Journal
from stepwire.store._log_notes import Happened
from stepwire.wire import Kind
from stepwire.wire._codes import Op
from tests.simulation.job import Job
from tests.simulation.plan import MODES
from tests.simulation.seat import HEADER
from tests.simulation.wire import FRAME, frame
from tests.simulation.workloads import WrongRows

REACHED = {
    *("sync, training", "sync, counting", "async, counting", "half_async, counting"),
    *("geo, counting", "merged steps", "dropped frame", "dropped reply", "doubled frame"),
    *("late frame", "reconnect", "takeover", "death", "fenced", "shards apart", "tables apart"),
    *("count begun anew", "abort", "session_failed", "pause", "fold", "crash"),
    *("crash while folding", "torn record", "raw, training", "reordered chunks"),
    "raw session failed",
}


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_every_run_ends_with_the_right_rows(first):
    seen = sum((Job(seed).run().seen for seed in range(first, first + 250)), Counter())
    assert set(seen) == REACHED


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


class WithoutDuplicateDetection(Job):
    """Each submit is renumbered as the step that its server takes next, so none is a repeat."""

    def tamper(self, shard, data):
        _, op, merged, request, table_id, ticket = FRAME.unpack_from(data)
        if op != Op.COMMIT:
            return data
        session, step, rank, *rest = HEADER.unpack_from(data, FRAME.size)
        if rest[5] != Kind.SUBMIT:
            return data
        steps = next(table.steps for table in shard.catalog.tables if table.id == table_id)
        seats = {each.rank: each.steps for each in steps.events() if isinstance(each, Seated)}
        step = steps.clock if self.plan.mode == "sync" else seats.get(rank, 0) + merged
        body = HEADER.pack(session, step, rank, *rest) + data[FRAME.size + HEADER.size :]
        return frame(op, body, request, table_id, ticket, merged)


def failures(kind, seeds):
    for seed in seeds:
        try:
            kind(seed).run()
        except AssertionError as failure:
            yield failure


@pytest.mark.parametrize("mode", ["sync", "async", "half_async", "geo"])
def test_it_notices_when_duplicates_are_applied(mode):
    seeds = range(MODES.index(mode), 300, len(MODES))
    wrong = next(f for f in failures(WithoutDuplicateDetection, seeds) if isinstance(f, WrongRows))
    assert "python -m tests.simulation" in wrong.__notes__[0]


def test_it_notices_when_closes_are_not_logged(monkeypatch):
    def note(journal, what, data=b"", note=Journal.note):
        if not (isinstance(what, Happened) and type(what.event).__name__ == "Closed"):
            note(journal, what, data)

    monkeypatch.setattr(Journal, "note", note)
    assert any("a recovery changed" in str(failure) for failure in failures(Job, range(200)))
