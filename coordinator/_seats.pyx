"""The rules that opened sessions add: seats, takeovers, early closes, and replies that wait."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.base cimport Buffer
from stepwire.coordinator._steps cimport Retired, Seat, Steps
from stepwire.wire._codec cimport ABORT, CLOSE, SUBMIT, Commit
from stepwire.wire._codes cimport Code

from stepwire.wire._errors import error


@cython.no_gc_clear
cdef class SeatedSteps(Steps):
    """Steps of a table that takes opened sessions as well as raw ones."""

    def open(self, request, uint64_t ticket, uint64_t connection, uint64_t unused_id):
        """Takes a seat and returns the session's id, or None if the open has to wait.

        A new session, if one is needed, gets `unused_id`.
        """
        cdef uint32_t rank = request.rank
        cdef Seat* seat = NULL
        cdef bint joins = self.is_live() and self.opened and request.terms == self.terms
        if rank >= request.terms.world:
            raise error(Code.BAD_REQUEST, f"rank {rank} is outside world {request.terms.world}")
        if self.is_live() and not self.opened:
            raise self._taken(f"raw session {self.config.session}")
        if self.is_live() and (joins or self.has_connected_rank()):
            seat = &self.seats[rank] if rank < self.config.world else NULL
            if seat != NULL and seat.closed and seat.client == request.client:
                return None
            if not joins:
                raise self._taken(f"a session with {self.terms}, not {request.terms}")
            if seat.ticket == ticket and connection < seat.connection:
                raise error(Code.FENCED, "this open was sent again on a newer connection")
        if request.step is not None and self.clock - request.step not in (0, 1):
            raise error(
                Code.STEP_MISMATCH,
                f"table {self.name!r} has committed {self.clock} steps, so rank {rank} cannot "
                f"start at step {request.step}; leave out step= to start where the table is",
            )
        if not joins:
            self._replace_session(request.terms, unused_id)

        seat = &self.seats[rank]
        if seat.ticket:
            self.vacate(rank)
            self.closed_ranks -= seat.closed
        else:
            self.taken_seats += 1
            self.changes += self.taken_seats == self.config.world
        seat[0] = Seat(ticket, request.client, connection, True, False)
        return self.config.session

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
        if self.start(&config) != Code.OK:
            raise error(Code.OUT_OF_MEMORY, f"not enough memory for {terms.world} seats")
        self.opened = True
        self.terms = terms
        self.committed = self.clock - 1
        self.taken_seats = 0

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
        """The ranks that are awaited for the step in flight, never opened, and not closed."""
        if not self.is_live():
            return [], [], []
        unclosed = [rank for rank in range(self.config.world) if not self.seats[rank].closed]
        return (
            [rank for rank in unclosed if not self.held.is_complete(rank)],
            [rank for rank in unclosed if self.opened and not self.seats[<uint32_t>rank].ticket],
            unclosed,
        )

    cdef bint has_connected_rank(self) noexcept:
        cdef bint closes_wait = self.taken_seats < self.config.world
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

    cdef Code commit(
        self, const Commit* header, Sender sender, Buffer** payload, int64_t* answer
    ) noexcept nogil:
        """As exchange(), for an opened session. After WAIT, poll() gives the answer."""
        cdef Code code = self.identify(header, sender)
        if code == Code.OK and header.kind == SUBMIT:
            if self.held.empty():
                self.config.learning_rate = header.learning_rate
            if header.step > self.committed and header.learning_rate != self.config.learning_rate:
                code = Code.CONFIG_MISMATCH
            else:
                code = self.submit(header, payload)
            if code != Code.OK:
                self.fail_submit(code, header)
                return code
            if header.chunk + 1 < header.chunks:
                return Code.OK
        elif code == Code.OK and header.kind == CLOSE:
            if header.step > self.clock:
                return Code.UNCOMMITTED_CLOSE
            if self.held.announced(header.rank):
                self.held.drop(header.rank)
                self.changes += 1
            self.close_rank(header.rank)
            if self.is_live():
                self.commit_if_complete()
        elif code == Code.OK and header.kind == ABORT:
            self.remember_abort(header)
        return self.poll(header, sender, answer)

    cdef void fail_submit(self, Code code, const Commit* header) noexcept with gil:
        # Otherwise the rank's next batch would be taken for a repeat of this one, and lost.
        if self.is_live():
            cause = self.explain(code, header).removeprefix(f"table {self.name!r}: ")
            self.fail(Code.SESSION_FAILED, f"a submit was refused: {cause}")

    cdef Code poll(self, const Commit* header, Sender sender, int64_t* answer) noexcept nogil:
        cdef Code code = self.identify(header, sender)
        answer[0] = self.committed
        if code == Code.SESSION_ENDED:
            return self.answer_retired(self.find_retired(header.session), header.kind, answer)
        if code == Code.SESSION_FAILED and header.session == self.config.session:
            if header.kind != SUBMIT:
                return code
            # A step that was applied stays applied, and every rank of one that failed hears why.
            return Code.OK if header.step <= self.committed else self.failure
        if code != Code.OK:
            return code
        if header.kind == SUBMIT and header.step > self.committed:
            return Code.WAIT if self.held.is_complete(header.rank) else Code.OUT_OF_ORDER
        if header.kind == CLOSE and self.taken_seats < self.config.world:
            return Code.WAIT
        return Code.OK

    cdef Code poll_pull(self, const Commit* header, Sender sender) noexcept nogil:
        """Whether the table has all the steps before `header.step`."""
        cdef Code code = self.identify(header, sender)
        if code != Code.OK or header.step <= self.clock:
            return code
        if header.step == self.clock + 1 and self.held.is_complete(header.rank):
            return Code.WAIT
        return Code.OUT_OF_ORDER
