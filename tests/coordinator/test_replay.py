"""Events as data. The simulation replays them, and compares the result after every crash."""

import msgspec
import pytest

from stepwire.coordinator._events import Closed, Event, Failed, Remembered, Seated, Started
from stepwire.coordinator._opens import Opens
from stepwire.coordinator._replay import finish_recovery, redo, redo_step, summarize
from stepwire.coordinator._steps import Steps, Workspace
from stepwire.wire._messages import Open, Terms
from tests.support.sites import raises

ASYNC = Terms(2, mode="async", staleness=1)


class Table(Steps):
    def __init__(self):
        super().__init__("items", 2, Workspace(1 << 20))
        self._opens = Opens(self)

    def open(self, request, *ids):
        return self._opens.open(request, (), *ids)

    def redo(self, event):
        redo(self, event, {}.__getitem__)

    def redo_step(self, *step):
        redo_step(self, *step)
        self.count_table(self, False, 0)


def fresh(clock=0):
    steps = Table()
    steps.set_clock(clock, 0)
    return steps


def rebuilt(events, clock=0):
    steps = fresh(clock)
    steps.on_event = lambda event: pytest.fail(f"a replay reported {event}")
    for event in msgspec.msgpack.decode(msgspec.msgpack.encode(events), type=list[Event]):
        steps.redo(event)
    steps.on_event = None
    return steps


def test_reported_events_and_the_summary_both_rebuild_the_state():
    steps, heard = fresh(5), []
    steps.on_event = heard.append
    steps.open(Open(Terms(2), 0, 10), 100, 1, 7)
    steps.abort(7, "of a test")
    steps.open(Open(ASYNC, 1, 11), 101, 2, 8)
    steps.open(Open(ASYNC, 1, 11), 101, 3, 9)
    steps.open(Open(ASYNC, 1, 12), 102, 4, 9)
    assert [type(each) for each in heard] == [Started, Seated, Failed, Started, Seated, Seated]
    for copy in (rebuilt(heard, 5), rebuilt(summarize(steps), 5)):
        finish_recovery(copy)
        assert summarize(copy) == summarize(steps)
        assert copy.open(Open(ASYNC, 1, 12), 102, 1, 9).session == 8


def test_an_open_sent_again_does_not_take_the_seat_from_a_later_one():
    steps = fresh()
    steps.open(Open(Terms(1), 0, 10), 100, 1, 7)
    steps.open(Open(Terms(1), 0, 11), 101, 2, 8)
    for table in (steps, rebuilt(summarize(steps))):
        with raises("fenced", "while this one was opening"):
            table.open(Open(Terms(1), 0, 10), 100, 3, 9)
        assert table.has_seat(0, 101)


def test_replayed_steps_count_for_the_table_and_the_seat():
    steps = rebuilt([Started(7, 2, 2, 0, 1, -1, ASYNC), Seated(1, 100, 10, 0, 100)])
    steps.redo_step(7, 1, 0)
    steps.redo_step(7, 1, 4)
    opened = rebuilt(summarize(steps), steps.clock).open(Open(ASYNC, 1, 11), 101, 1, 8)
    assert (opened.clock, opened.steps, opened.series) == (2, 5, 100)


def test_a_raw_session_is_recovered_as_failed():
    steps, heard = rebuilt([Started(7, 2, 2, 0.5, 2, -1, None)]), []
    steps.redo_step(7, 0, 0)
    steps.on_event = heard.append
    finish_recovery(steps)
    assert (steps.session, steps.clock, [type(each) for each in heard]) == (None, 1, [Failed])


@pytest.mark.parametrize("later", [0, 3, 1030])
def test_a_failed_session_keeps_its_place_among_the_retired(later):
    events = [Remembered(5, 3, None), Started(7, 2, 2, 0.5, 2, -1, None), Failed(11, "disk")]
    events += [Remembered(100 + n, -1, "aborted") for n in range(later)]
    summary = summarize(rebuilt(events))
    assert summary[:-1][-1024:] == events[-1024:]
    assert summarize(rebuilt(summary)) == summary


@pytest.mark.parametrize(
    "event", [Closed(2), Seated(2, 1, 1, 0, 1), Started(8, 1, 2, 0, 1, -1, None)], ids=repr
)
def test_what_cannot_follow_is_refused(event):
    steps = rebuilt([Started(7, 2, 2, 0, 2, -1, Terms(2))])
    with pytest.raises(ValueError, match="cannot follow"):
        steps.redo(event)
    for step in ((8, 0, 0), (7, 2, 0), (7, 0, 1)):
        with pytest.raises(ValueError, match="cannot follow"):
            steps.redo_step(*step)


def test_only_the_holder_can_begin_a_count_anew():
    steps = rebuilt([Started(7, 2, 2, 0, 1, -1, ASYNC), Seated(1, 100, 10, 5, 90)])
    with raises("fenced"):
        steps.open(Open(ASYNC, 1, 11, restart=99), 101, 1, 8)
    opened = steps.open(Open(ASYNC, 1, 10, restart=100), 102, 1, 8)
    assert (opened.steps, opened.series) == (0, 102)


def test_an_open_that_is_late_on_an_old_connection_starts_no_session():
    steps = fresh()
    steps.open(Open(Terms(1), 0, 10), 100, 2, 7)
    steps.redo(Closed(0))
    with raises("fenced", "newer connection"):
        steps.open(Open(Terms(1), 0, 10), 100, 1, 8)
    assert steps.session is None


def test_levelling_waits_for_a_pause_and_has_a_limit():
    steps = rebuilt([Started(7, 2, 2, 0, 1, -1, ASYNC), Seated(1, 100, 10, 0, 100)])
    steps.redo_step(7, 1, 0)
    steps = rebuilt(summarize(steps), steps.clock)
    assert steps.open(Open(Terms(1), 0, 11), 101, 1, 8).uneven
    with raises("limit_exceeded"):
        steps.open(Open(Terms(1), 0, 11, level=2**40), 101, 1, 8)
    steps.pause()
    assert (steps.open(Open(Terms(1), 0, 11, level=2), 101, 1, 8), steps.clock) == (steps, 1)
