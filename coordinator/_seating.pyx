"""Who holds each seat of an opened session: opens, takeovers, lost connections, step counts."""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint32_t, uint64_t

from stepwire.coordinator._steps cimport Retired, Seat, Steps
from stepwire.wire._codec cimport SUBMIT, Commit
from stepwire.wire._codes cimport Code

from collections import OrderedDict

from stepwire.coordinator._events import Seated
from stepwire.wire._errors import error
from stepwire.wire._messages import Opened

cdef enum:
    # An open is only sent again within its timeout, in which few takeovers can happen.
    FENCED_MAX = 1024
    # Holds the loop for a second or so. A rank that dies leaves shards at most 65,536 steps apart.
    LEVEL_STEPS_MAX = 1 << 20
    CLIENTS_BESIDE_RANKS = 1024  # Remembered, beside one for each rank.


@cython.no_gc_clear
cdef class Seating(Steps):
    def __cinit__(self, *arguments):
        self.fenced = {}
        self.newest_connections = OrderedDict()

    def open(self, request, uint64_t ticket, uint64_t connection, uint64_t unused_id):
        """Takes a seat and returns the reply, or None if the open has to wait.

        A new session, if one is needed, gets `unused_id`.
        """
        cdef uint32_t rank = request.rank
        cdef Seat* seat = NULL
        cdef bint joins = self.is_live() and self.opened and request.terms == self.terms
        if rank >= request.terms.world:
            raise error(Code.BAD_REQUEST, f"rank {rank} is outside world {request.terms.world}")
        self._check_connection(request.client, connection, request.terms.world)
        cdef uint64_t holder = self.seats[rank].ticket if joins else 0
        cdef bint overtaken = request.restart and holder not in (0, ticket, request.restart)
        if overtaken or ticket in self.fenced:
            raise error(
                Code.FENCED,
                f"table {self.name!r}: a newer session took rank {rank}'s seat while this one was "
                "opening; check that no two processes use the same rank",
            )
        if self.is_live() and not self.opened:
            raise self._taken(f"raw session {self.config.session}")
        if self.is_live() and (joins or self.has_connected_rank()):
            if rank < self.config.world and self.seats[rank].client == request.client:
                if self.seats[rank].closed and not (joins and self.asynchronous):
                    return None
            if not joins:
                raise self._taken(f"a session with {self.terms}, not {request.terms}")

        cdef int64_t level = request.level if request.terms.mode == "sync" else 0
        if level - self.clock > LEVEL_STEPS_MAX:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"this shard of table {self.name!r} is over {LEVEL_STEPS_MAX:,} steps behind "
                "another; save the table and load it, to bring them level",
            )
        if level > self.clock and self.pauses:
            return None
        cdef bint counts_on = holder and not request.restart
        cdef int64_t steps = self.seats[rank].steps if counts_on else 0
        self._check_step(request, steps)
        if not joins:
            self._replace_session(request.terms, unused_id)
        seat = &self.seats[rank]
        if holder:
            self.vacate(rank)
        if holder != ticket:
            series = seat.series if counts_on else ticket
            event = Seated(rank, ticket, request.client, steps, series)
            self.seat(event)
            self.report(event)
        seat.connected, seat.connection = True, connection
        self.level(level)
        return Opened(self.config.session, self.clock, seat.steps, seat.series, self.uneven)

    cdef level(self, int64_t clock):
        """Commits empty steps until the table has had `clock`."""
        cdef Commit header = self.config
        cdef Code code
        while self.clock < clock:
            header.step = self.committed + 1
            if not self.held.empty():
                raise error(Code.OUT_OF_ORDER, f"step {header.step} has begun, and is not empty")
            code = self.apply(&header, 0, 0)
            if code != Code.OK:
                raise error(code, self.explain(code, &header))

    def _check_connection(self, client, connection, uint32_t world):
        """The first copy of an open can arrive last, even after its session has ended."""
        if connection < self.newest_connections.get(client, 0):
            raise error(Code.FENCED, "this open's client has moved to a newer connection")
        self.newest_connections[client] = connection
        self.newest_connections.move_to_end(client)
        while len(self.newest_connections) > CLIENTS_BESIDE_RANKS + max(world, self.config.world):
            self.newest_connections.popitem(last=False)

    def _check_step(self, request, int64_t steps):
        if request.step is None:
            return
        if request.terms.mode == "sync":
            if self.clock - request.step in (0, 1):
                return
            where = f"table {self.name!r} has committed {self.clock} steps"
        else:
            if request.step <= steps:
                return
            where = f"its seat in this session on table {self.name!r} has had {steps} steps"
        raise error(
            Code.STEP_MISMATCH,
            f"{where}, so rank {request.rank} cannot start at step {request.step}; leave out "
            "step= to start where the table is",
        )

    def _taken(self, str holder):
        return error(
            Code.CONFIG_MISMATCH,
            f"table {self.name!r} is in use by {holder}; close that session, or end it with "
            "table.abort()",
        )

    def _replace_session(self, terms, uint64_t session):
        cdef Commit config = Commit(session, 0, 0, terms.world, self.dim, 0, 0, 1, SUBMIT, 0, 1, 1)
        config.divisor = terms.divisor
        if self.is_live():
            self.fail(Code.SESSION_FAILED, f"no rank was connected when a job with {terms} began")
        self.begin(&config, terms, self.clock - 1)
        self.report(self.started())

    cdef begin(self, const Commit* config, object terms, int64_t committed):
        """Starts a session, which without terms is raw."""
        if self.start(config) != Code.OK:
            raise error(Code.OUT_OF_MEMORY, f"not enough memory for {config.world} seats")
        self.committed = committed
        if terms is None:
            return
        self.opened = True
        self.terms = terms
        self.taken_seats = 0
        self.asynchronous = terms.mode != "sync"
        self.adds = terms.mode == "geo"
        self.staleness = -1 if terms.staleness is None or terms.mode == "sync" else terms.staleness
        self.slowest, self.slowest_seats = INT64_MAX, 0

    cdef object opened_terms(self):
        return self.terms if self.opened else None

    cdef seat(self, event):
        """Does what a `Seated` event says. The seat is not connected yet."""
        cdef Seat* seat = &self.seats[<uint32_t>event.rank]
        cdef Seat before = seat[0]
        if before.ticket:
            self.fence(before.ticket)
            self.closed_ranks -= before.closed
        else:
            self.taken_seats += 1
            self.changes += self.taken_seats == self.config.world
        seat.ticket, seat.client = event.ticket, event.client
        seat.steps, seat.series = event.steps, event.series
        seat.closed = False
        if self.staleness < 0:
            return
        if seat.steps < self.slowest:
            self.slowest, self.slowest_seats = seat.steps, 1
            return
        self.slowest_seats += seat.steps == self.slowest
        if before.ticket and not before.closed:
            self.leave_slowest(before.steps)

    cdef fence(self, uint64_t ticket):
        self.fenced[ticket] = None
        if len(self.fenced) > FENCED_MAX:
            del self.fenced[next(iter(self.fenced))]

    def holds(self, uint32_t rank, uint64_t ticket):
        """Whether `ticket` has this seat in the live session."""
        if not (self.is_live() and self.opened and rank < self.config.world):
            return False
        return ticket != 0 and self.seats[rank].ticket == ticket

    def leave(self, uint32_t rank, uint64_t ticket, uint64_t connection):
        """The seat's holder is gone from this connection, and its chunks go with it."""
        if self.holds(rank, ticket) and self.seats[rank].connection <= connection:
            self.vacate(rank)

    def ranks(self):
        """The ranks that others wait for, that have never opened, and that have not closed."""
        cdef uint32_t rank
        cdef Seat* seat
        awaited, unopened, unclosed = [], [], []
        for rank in range(self.config.world if self.is_live() else 0):
            seat = &self.seats[rank]
            if seat.closed:
                continue
            unclosed.append(rank)
            if self.opened and not seat.ticket:
                unopened.append(rank)
            if self.opened and self.asynchronous:
                if self.staleness >= 0 and seat.ticket and seat.steps == self.slowest:
                    awaited.append(rank)
            elif not self.held.is_complete(rank):
                awaited.append(rank)
        return awaited, unopened, unclosed

    cdef bint has_connected_rank(self) noexcept:
        cdef bint closes_wait = self.taken_seats < self.config.world and not self.asynchronous
        cdef uint32_t rank
        for rank in range(self.config.world):
            if self.seats[rank].connected and (closes_wait or not self.seats[rank].closed):
                return True
        return False

    cdef void vacate(self, uint32_t rank) noexcept nogil:
        self.held.drop(rank)
        self.seats[rank].connected = False
        self.changes += 1

    cdef Code identify(self, const Commit* header, Sender sender) noexcept nogil:
        """OK if the sender holds its seat in the live session."""
        cdef Retired* past
        if header.session != self.config.session:
            past = self.find_retired(header.session)
            if not past:
                return Code.UNKNOWN_SESSION
            return Code.SESSION_FAILED if past.failed else Code.SESSION_ENDED
        if (
            not self.opened
            or header.world != self.config.world
            or header.dim != self.config.dim
            or header.divisor != self.config.divisor
        ):
            return Code.CONFIG_MISMATCH
        cdef Seat* seat = &self.seats[header.rank]
        if not sender.ticket or sender.ticket != seat.ticket or sender.connection < seat.connection:
            return Code.FENCED
        return Code.OK if self.is_live() else Code.SESSION_FAILED

    cdef bint resume_seat(self, const Commit* header, Sender sender) noexcept nogil:
        """Moves a seat to its holder's new connection. True if it did."""
        if self.identify(header, sender) != Code.OK:
            return False
        cdef Seat* seat = &self.seats[header.rank]
        if seat.connected and seat.connection == sender.connection:
            return False
        self.vacate(header.rank)
        seat.connected, seat.connection = True, sender.connection
        return True

    cdef int64_t committed_for(self, uint32_t rank) noexcept nogil:
        if self.opened and self.asynchronous and rank < self.config.world:
            return self.seats[rank].steps - 1
        return self.committed

    cdef void close_rank(self, uint32_t rank) noexcept nogil:
        cdef bint was_open = not self.seats[rank].closed
        Steps.close_rank(self, rank)
        if was_open and self.opened and self.staleness >= 0:
            self.leave_slowest(self.seats[rank].steps)

    cdef void count_steps(self, uint32_t rank, int64_t steps) noexcept nogil:
        cdef int64_t before = self.seats[rank].steps
        self.seats[rank].steps = steps
        if self.staleness >= 0:
            self.leave_slowest(before)

    cdef void leave_slowest(self, int64_t steps) noexcept nogil:
        """An open seat that had `steps` has moved on, or closed."""
        if steps == self.slowest:
            self.slowest_seats -= 1
            if not self.slowest_seats:
                self.find_slowest()

    # Once for each step of the slowest, which is constant work for each step of a rank.
    cdef void find_slowest(self) noexcept nogil:
        cdef uint32_t rank
        cdef Seat* seat
        self.slowest, self.slowest_seats = INT64_MAX, 0
        for rank in range(self.config.world):
            seat = &self.seats[rank]
            if not seat.ticket or seat.closed or seat.steps > self.slowest:
                continue
            if seat.steps < self.slowest:
                self.slowest, self.slowest_seats = seat.steps, 0
            self.slowest_seats += 1
        self.changes += 1
