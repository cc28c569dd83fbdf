"""Events as data. The simulation replays them, and compares the result after every crash."""

import msgspec
import pytest

from stepwire.coordinator._events import Closed, Event, Failed, Remembered, Seated, Started
from stepwire.coordinator._replay import in_order, lost_by_restart, summarize
from stepwire.wire._messages import Open, Terms
from tests.coordinator.tables import Tables
from tests.support.sites import raises

ASYNC = Terms(2, mode="async", staleness=1)


def replayed(events, names="a", clock=0):
    tables = Tables(names, clock)
    encoded = msgspec.json.encode(events)
    for name, event in msgspec.json.decode(encoded, type=list[tuple[str, Event]]):
        tables.apply(tables[name], event)
    return tables


def given(*events):
    return replayed([("a", event) for event in events])


def from_summary(tables):
    summaries = {name: summarize(state) for name, state in tables.state().items()}
    return replayed(list(in_order(summaries)), "".join(tables), tables.lead.clock)


@pytest.mark.parametrize("names", ["a", "abc"])
def test_an_opens_events_and_the_summary_both_rebuild_the_state(names):
    tables = Tables(names, 5)
    tables.open(Open(Terms(2), 0, 10), 100, 1, 7)
    tables.apply(tables.lead, Failed(6, "of a test"))
    tables.open(Open(ASYNC, 1, 11), 101, 2, 8)
    tables.open(Open(ASYNC, 1, 11), 101, 3, 9)
    tables.open(Open(ASYNC, 1, 12), 102, 4, 9)
    kinds = [type(event) for _, event in tables.heard]
    assert kinds == [Started, Seated, Failed, Started, Seated, Seated]
    for copy in (replayed(tables.heard, names, 5), from_summary(tables)):
        assert lost_by_restart(copy.lead) is None
        assert copy.state() == tables.state()
        assert copy.open(Open(ASYNC, 1, 12), 102, 1, 9).session == 8


def test_an_open_sent_again_does_not_take_the_seat_from_a_later_one():
    tables = Tables("ab")
    tables.open(Open(Terms(1), 0, 10), 100, 1, 7)
    tables.open(Open(Terms(1), 0, 11), 101, 2, 8)
    for each in (tables, from_summary(tables)):
        with raises("fenced", "while this one was opening"):
            each.open(Open(Terms(1), 0, 10), 100, 3, 9)
        assert each.lead.has_seat(0, 101)


def test_replayed_steps_count_for_the_table_and_the_seat():
    tables = given(Started(7, 2, 2, 0, 1, -1, ASYNC, []), Seated(1, 100, 10, 0, 100))
    tables.step(7, 1, 0)
    tables.step(7, 1, 4)
    opened = (copy := from_summary(tables)).open(Open(ASYNC, 1, 11), 101, 1, 8)
    assert (copy.lead.clock, opened.steps, opened.series) == (2, 5, 100)
    assert copy.lead.repair_state.uneven


@pytest.mark.parametrize("terms", [None, Terms(2), ASYNC], ids=["raw", "old sync", "old async"])
def test_a_session_that_cannot_go_on_is_replayed_and_then_failed(terms):
    tables = given(Started(7, 2, 2, 0.5, 2, -1, terms, None))
    tables.step(7, 0, 0)
    for each in (from_summary(tables), tables):
        each.apply(each.lead, lost_by_restart(each.lead))
        assert (each.lead.session, each.lead.clock) == (None, 1)


@pytest.mark.parametrize("later", [0, 3, 1030])
def test_a_failed_session_keeps_its_place_among_the_retired(later):
    events = [Remembered(5, 3, None), Started(7, 2, 2, 0.5, 2, -1, None), Failed(11, "disk")]
    events += [Remembered(100 + n, -1, "aborted") for n in range(later)]
    summary = summarize(given(*events).lead.state())
    assert summary[:-1][-1024:] == events[-1024:]
    assert summarize(given(*summary).lead.state()) == summary


@pytest.mark.parametrize(
    "event", [Closed(2), Seated(2, 1, 1, 0, 1), Started(8, 1, 2, 0, 1, -1, None)], ids=repr
)
def test_what_cannot_follow_is_refused(event):
    tables = given(Started(7, 2, 2, 0, 2, -1, Terms(2), []))
    with pytest.raises(ValueError, match="cannot follow"):
        tables.apply(tables.lead, event)
    for step in ((8, 0, 0), (7, 2, 0), (7, 0, 1)):
        with pytest.raises(ValueError, match="cannot follow"):
            tables.step(*step)


def test_only_the_holder_can_begin_a_count_anew():
    tables = given(Started(7, 2, 2, 0, 1, -1, ASYNC, []), Seated(1, 100, 10, 5, 90))
    with raises("fenced"):
        tables.open(Open(ASYNC, 1, 11, restart=99), 101, 1, 8)
    opened = tables.open(Open(ASYNC, 1, 10, restart=100), 102, 1, 8)
    assert (opened.steps, opened.series) == (0, 102)


def test_an_open_that_is_late_on_an_old_connection_starts_no_session():
    tables = Tables("ab")
    tables.open(Open(Terms(1), 0, 10), 100, 2, 7)
    tables.apply(tables.lead, Closed(0))
    with raises("fenced", "newer connection"):
        tables.open(Open(Terms(1), 0, 10), 100, 1, 8)
    assert tables.lead.session is None


def test_a_higher_generation_ends_a_session_that_is_over_on_another_shard():
    tables = Tables("ab")
    first = tables.open(Open(Terms(2), 0, 10), 100, 1, 7)
    again = tables.open(Open(Terms(2), 0, 10, generation=first.generation + 3), 100, 1, 8)
    assert (again.session, again.generation) == (8, first.generation + 3)
    assert {steps.repair_state.generation for steps in tables.values()} == {again.generation}


def test_the_tables_of_a_live_session_may_be_freed_in_any_order():
    tables = Tables("abc")
    tables.open(Open(Terms(1), 0, 10), 100, 1, 7)
    del tables["b"]
    assert (tables.lead.others, tables["c"].lead) == ([], tables["c"])
