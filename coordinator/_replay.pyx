"""Rebuilds a table's session state from events. One that does not fit is a ValueError."""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from stepwire.coordinator._seating cimport Seating
from stepwire.coordinator._steps cimport RETIRED_MAX, Retired, Seat
from stepwire.wire._codec cimport SUBMIT, Commit
from stepwire.wire._codes cimport Code

from stepwire.coordinator._events import Closed, Failed, Fenced, Remembered, Seated, Started, Uneven
from stepwire.wire._codec import WORLD_MAX


def redo(Seating steps not None, event):
    listener, steps.on_event = steps.on_event, None
    try:
        if not _redo(steps, event):
            raise ValueError(f"{event} cannot follow what table {steps.name!r} has been through")
    finally:
        steps.on_event = listener


cdef bint _redo(Seating steps, event) except -1:
    cdef Commit config
    if isinstance(event, Fenced):
        steps.fence(event.ticket)
    elif isinstance(event, Uneven):
        steps.uneven = True
    elif isinstance(event, Remembered):
        if not steps.prepare_retired():
            raise MemoryError
        steps.remember(event.session, event.committed, event.cause)
    elif isinstance(event, Started):
        if steps.is_live() or not event.session or not 1 <= event.world <= WORLD_MAX:
            return False
        config = Commit(event.session, 0, 0, event.world, event.dim, 0, 0, 1, SUBMIT, 0, 1, 1)
        config.learning_rate, config.divisor = event.learning_rate, event.divisor
        steps.begin(&config, event.terms, event.committed)
    elif not steps.is_live():
        return False
    elif isinstance(event, Failed):
        steps.fail(<Code><int>event.code, event.cause)
    elif not 0 <= event.rank < steps.config.world:
        return False
    elif isinstance(event, Closed):
        steps.close_rank(event.rank)
    elif isinstance(event, Seated) and steps.opened:
        steps.seat(event)
    else:
        return False
    return True


def redo_step(Seating steps not None, uint64_t session, uint32_t rank, int64_t step):
    cdef bint alone = steps.opened and steps.asynchronous
    if (
        not steps.is_live()
        or session != steps.config.session
        or rank >= steps.config.world
        or (step < steps.seats[rank].steps if alone else step != steps.committed + 1)
    ):
        raise ValueError(
            f"rank {rank}'s step {step} of session {session} cannot follow what table "
            f"{steps.name!r} has been through"
        )
    steps.committed += 1
    steps.clock += 1
    steps.uneven = alone
    if alone:
        steps.count_steps(rank, step + 1)


def summarize(Seating steps not None):
    cdef size_t count = steps.retired_count
    cdef size_t n, place
    cdef Retired* past
    cdef bint failed = steps.config.session != 0 and not steps.is_live()
    events = [Fenced(ticket) for ticket in steps.fenced] + [Uneven()] * steps.uneven
    # A failed session is among the retired already, and must keep its place there.
    if failed and not steps.find_retired(steps.config.session):
        events += _present(steps, "")
    for n in range(count - min(count, <size_t>RETIRED_MAX), count):
        place = n % RETIRED_MAX
        past = &steps.retired[place]
        cause = steps.causes[place] if past.failed else None
        if failed and past.session == steps.config.session:
            events += _present(steps, cause)
        else:
            events.append(Remembered(past.session, past.committed, cause))
    if steps.is_live():
        events += _present(steps, None)
    return events


cdef list _present(Seating steps, str cause):
    cdef uint32_t rank
    cdef Seat* seat
    events = [steps.started()]
    for rank in range(steps.config.world):
        seat = &steps.seats[rank]
        if seat.ticket:
            events.append(Seated(rank, seat.ticket, seat.client, seat.steps, seat.series))
        if seat.closed:
            events.append(Closed(rank))
    if cause is not None:
        events.append(Failed(<int>steps.failure, cause))
    return events
