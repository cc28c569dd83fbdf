"""Checks that a journal's events fit a table's state, and sums that state up as events."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from stepwire.coordinator._events import (
    Closed,
    Ended,
    Event,
    Failed,
    Fenced,
    RepairState,
    Seated,
    SessionState,
    Started,
    Stepped,
    StepsState,
)
from stepwire.coordinator._steps import Steps
from stepwire.wire._codec import WORLD_MAX
from stepwire.wire._codes import Code

Key = TypeVar("Key")


def check_event(steps: Steps, event: Event, others: Sequence[Steps] = ()) -> None:
    """Raises ValueError unless take() can do this now."""
    match event:
        case Started():
            names = [table.name for table in (steps, *others)]
            fits = (
                bool(event.session)
                and 1 <= event.world <= WORLD_MAX
                and event.dim == steps.dim
                and names == sorted(set(names))
                and not any(table.lead.session for table in (steps, *others))
            )
        case Ended():
            fits = bool(steps.session)
        case Failed():
            fits = bool(steps.session and event.code)
        case Closed():
            fits = 0 <= event.rank < steps.world
        case Seated():
            fits = 0 <= event.rank < steps.world and steps.terms is not None
        case _:
            fits = True
    if not fits:
        raise _cannot_follow(steps, str(event))


def check_step(lead: Steps, stepped: Stepped, tables: Sequence[Steps]) -> None:
    """Raises ValueError unless replay() can do this now."""
    terms, step, rank = lead.terms, stepped.step, stepped.rank
    if stepped.session != lead.session or rank >= lead.world:
        fits = False
    elif terms is not None and terms.mode != "sync":
        fits = lead.seat(rank).steps <= step < 2**63 - 1
    else:
        fits = step == lead.committed + 1
    if not fits or len(set(tables)) < len(tables):
        raise _cannot_follow(lead, f"rank {rank}'s step {step} of session {stepped.session}")
    for steps, table in zip(tables, stepped.tables, strict=True):
        if table.clock != steps.clock or steps.lead is not lead:
            raise ValueError(f"step {table.clock} follows {steps.clock} steps")
        if table.dim != steps.dim:
            raise ValueError(f"a step has dim {table.dim} for a table of dim {steps.dim}")


def lost_by_restart(steps: Steps) -> Failed | None:
    """The failure of a recovered session that cannot go on."""
    if not steps.session or steps.started().others is not None:
        return None
    if steps.terms is not None:
        return Failed(Code.SESSION_FAILED, "its ranks ran release 0.1.0, and the server is newer")
    # The chunks of a raw session were acknowledged as they came, so nobody will send them again.
    return Failed(Code.SESSION_FAILED, "the server was restarted, and lost the chunks it held")


def summarize(state: StepsState) -> list[Event]:
    """The events that rebuild this state, on a fresh table with the same clock."""
    events: list[Event] = [*map(Fenced, state.fenced), *state.interrupted]
    latest = state.latest
    # The latest session is among the past ones if it has failed, and must keep its place there.
    failed = latest.started.session if latest and latest.failure else None
    if latest and failed and all(past.session != failed for past in state.past_sessions):
        events += [*_events_of(latest), Failed(latest.failure, "")]
    for past in state.past_sessions:
        if latest and past.session == failed:
            events += [*_events_of(latest), Failed(latest.failure, past.cause or "")]
        else:
            events.append(past)
    if latest and not failed:
        events += _events_of(latest)
    return [*events, state.repair]


def in_order(summaries: Mapping[Key, Sequence[Event]]) -> Iterator[tuple[Key, Event]]:
    """The events of several tables' summaries, in an order in which they can be taken."""

    def leads_others(table: Key) -> bool:
        return any(isinstance(event, Started) and event.others for event in summaries[table])

    # A table's own past sessions must have come and gone before another table's session takes it.
    for table in sorted(summaries, key=leads_others):
        yield from ((table, event) for event in summaries[table])
    # The start of a session has set the generation of all its tables.
    for table, events in summaries.items():
        if events and isinstance(events[-1], RepairState):
            yield table, events[-1]


def _events_of(session: SessionState) -> list[Event]:
    events: list[Event] = [session.started]
    for rank, seat in enumerate(session.seats):
        if seat.ticket:
            events.append(Seated(rank, seat.ticket, seat.client, seat.steps, seat.series))
        if seat.closed:
            events.append(Closed(rank))
    return events


def _cannot_follow(steps: Steps, what: str) -> ValueError:
    return ValueError(f"{what} cannot follow what table {steps.name!r} has been through")
