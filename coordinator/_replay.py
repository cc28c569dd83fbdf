"""Rebuilds a table's session state from events. One that does not fit is a ValueError."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stepwire.coordinator._events import (
    Closed,
    Confirmed,
    Ended,
    Event,
    Failed,
    Fenced,
    Remembered,
    RepairState,
    Seated,
    Started,
    Uneven,
)
from stepwire.coordinator._steps import Steps
from stepwire.wire._codec import WORLD_MAX
from stepwire.wire._codes import Code

FindSteps = Callable[[str], Steps]
"""Gives a table's steps by its name, or raises KeyError."""


def redo(steps: Steps, event: Event, find: FindSteps) -> None:
    """Does what the event says, without telling `on_event`."""
    listener, steps.on_event = steps.on_event, None
    try:
        match event:
            case Fenced():
                steps.fence(event.ticket)
            case Uneven():
                steps.set_repair_state(replace(steps.repair_state, uneven=True))
            case RepairState():
                steps.set_repair_state(event)
            case Remembered():
                steps.remember(event)
            case Started() if _can_start(steps, event, find):
                steps.start(event, tuple(map(find, event.others or ())))
            case Ended() if steps.session:
                steps.end()
            case Confirmed():
                steps.confirm(event.step)
            case Failed() if steps.session and event.code:
                steps.fail(event.code, event.cause)
            case Closed() if 0 <= event.rank < steps.world:
                steps.close_rank(event.rank)
            case Seated() if 0 <= event.rank < steps.world and steps.terms is not None:
                steps.take_seat(event)
            case _:
                raise _cannot_follow(steps, str(event))
    finally:
        steps.on_event = listener


def _can_start(steps: Steps, event: Started, find: FindSteps) -> bool:
    names = [steps.name, *(event.others or ())]
    return (
        bool(event.session)
        and 1 <= event.world <= WORLD_MAX
        and names == sorted(set(names))
        and not any(table.lead.session for table in (steps, *map(find, names[1:])))
    )


def restore(summaries: Sequence[tuple[Steps, Sequence[Event]]], find: FindSteps) -> None:
    """Gives fresh tables what summarize() gave of them."""

    def leads_others(events: Sequence[Event]) -> bool:
        return any(isinstance(event, Started) and event.others for event in events)

    # A table's own past sessions must have come and gone before another table's session takes it.
    for steps, events in sorted(summaries, key=lambda each: leads_others(each[1])):
        for event in events:
            redo(steps, event, find)
    # The start of a session has changed the standing of its tables.
    for steps, events in summaries:
        if events and isinstance(events[-1], RepairState):
            steps.set_repair_state(events[-1])


def redo_step(steps: Steps, session: int, rank: int, step: int) -> None:
    """Counts, for its session, a step whose header had these fields when the sink got it."""
    if session != steps.session or rank >= steps.world:
        fits = False
    elif steps.terms is not None and steps.terms.mode != "sync":
        fits = step >= steps.seat(rank).steps
    else:
        fits = step == steps.committed + 1
    if not fits:
        raise _cannot_follow(steps, f"rank {rank}'s step {step} of session {session}")
    steps.count_step(rank, step)


def finish_recovery(steps: Steps) -> None:
    """Call this once, after a replay, which leaves every seat without a connection."""
    # The chunks of a raw session were acknowledged as they came, so nobody will send them again.
    if steps.session and steps.terms is None:
        steps.fail(Code.SESSION_FAILED, "the server was restarted, and lost the chunks it held")


def summarize(steps: Steps) -> list[Event]:
    """The events that rebuild the present state, on a fresh table with the same clock."""
    events: list[Event] = [*map(Fenced, steps.fenced)]
    past_sessions = steps.past_sessions()
    # The latest session is among the past ones if it has failed, and must keep its place there.
    failed = steps.started().session if steps.failure else None
    if failed and all(past.session != failed for past in past_sessions):
        events += [*_latest_session(steps), Failed(steps.failure, "")]
    for past in past_sessions:
        if past.session == failed:
            events += [*_latest_session(steps), Failed(steps.failure, past.cause or "")]
        else:
            events.append(past)
    return [*events, *(_latest_session(steps) if steps.session else ()), steps.repair_state]


def _latest_session(steps: Steps) -> list[Event]:
    events: list[Event] = [started := steps.started()]
    for rank in range(started.world):
        seat = steps.seat(rank)
        if seat.ticket:
            events.append(Seated(rank, seat.ticket, seat.client, seat.steps, seat.series))
        if seat.closed:
            events.append(Closed(rank))
    return events


def _cannot_follow(steps: Steps, what: str) -> ValueError:
    return ValueError(f"{what} cannot follow what table {steps.name!r} has been through")
