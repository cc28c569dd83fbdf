"""Each move of a repair, from each state that a table can be in."""

import pytest

from stepwire.coordinator._events import (
    Confirmed,
    Froze,
    Kept,
    Levelled,
    Replaced,
    Thawed,
    Undid,
)
from stepwire.wire._messages import Open, Terms
from tests.coordinator.tables import Tables

LOADED = Replaced(4, 0, 0, 1, False)
MOVES = Confirmed(1), Kept(), Froze(9), Undid(), Levelled(4, 0), Thawed(True), LOADED
# What each move leaves: Final, Undoable or uNeven, in lower case when frozen. A dash is a refusal.
NEXT = {
    "F": "FFf---F",
    "U": "FFu---F",
    "N": "NNn---F",
    "f": "fff-nFF",
    "u": "ffufnUF",
    "n": "nnn-nNF",
}


def in_state(state):
    tables = Tables()
    tables.open(Open(Terms(1, mode="async" if state in "Nn" else "sync"), 0, 10), 100, 1, 7)
    tables.step(7, 0, 0, is_undoable=state in "Uu")
    if state.islower():
        tables.lead.take(Froze(3))
    return tables.lead


def state_of(steps):
    report = steps.repair_state
    letter = "U" if report.undo_session else "N" if report.uneven else "F"
    return letter.lower() if report.frozen else letter


@pytest.mark.parametrize("state", NEXT)
def test_every_move_from_every_state(state):
    for move, expected in zip(MOVES, NEXT[state], strict=True):
        before = (steps := in_state(state)).state()
        assert state_of(steps) == state
        if expected == "-":
            with pytest.raises(ValueError, match="a repair cannot"):
                steps.take(move)
            assert steps.state() == before
        else:
            steps.take(move)
            assert state_of(steps) == expected, move


def test_an_undo_takes_a_skip_back_too():
    tables = Tables("ab")
    tables.open(Open(Terms(1), 0, 10), 100, 1, 7)
    tables.step(7, 0, 0, skipped="b", is_undoable=True)
    assert [(each.clock, each.skipped) for each in tables.values()] == [(1, 0), (1, 1)]
    for event in (Froze(1), Undid(), Thawed(True)):
        for steps in tables.values():
            steps.take(event)
    assert [(each.clock, each.skipped) for each in tables.values()] == [(0, 0), (0, 0)]
    assert tables.lead.committed == -1
