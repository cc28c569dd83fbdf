"""The steps of opened sessions, in every mode: early closes, and replies that wait."""

cimport cython
from libc.stdint cimport int64_t, uint32_t

from csrc.base cimport Buffer
from stepwire.coordinator._seating cimport Seating, Sender
from stepwire.coordinator._steps cimport ADD, Seat
from stepwire.wire._codec cimport ABORT, CLOSE, QUERY, SUBMIT, Commit
from stepwire.wire._codes cimport Code

from stepwire.coordinator import _replay


@cython.no_gc_clear
cdef class SeatedSteps(Seating):
    """Steps of a table that takes opened sessions as well as raw ones."""

    def replay(self, event):
        """Redoes an event, without telling the sink or `on_event`."""
        _replay.redo(self, event)

    def replay_step(self, session, rank, step):
        """Counts a step whose header had these fields when the sink got it."""
        _replay.redo_step(self, session, rank, step)

    def events(self):
        """The events that rebuild the present state on a fresh table with the same clock."""
        return _replay.summarize(self)

    def recovered(self):
        """Call this once, after a replay."""
        # Replayed seats have no connection. Raw chunks were acknowledged, and so are never resent.
        if self.is_live() and not self.opened:
            self.fail(Code.SESSION_FAILED, "the server was restarted, and lost the chunks it held")

    cdef Code commit(
        self, const Commit* header, Sender sender, Buffer** payload, int64_t* answer
    ) noexcept nogil:
        """As exchange(), for an opened session. After WAIT, poll() gives the answer."""
        cdef Code code = self.identify(header, sender)
        if code == Code.OK and header.kind == SUBMIT:
            if self.asynchronous:
                code = self.submit_alone(header, sender, payload)
            else:
                code = self.submit_in_step(header, payload)
            if code != Code.OK:
                self.fail_submit(code, header)
                return code
            if header.chunk + 1 < header.chunks:
                return Code.OK
        elif code == Code.OK and header.kind == CLOSE:
            if header.step > self.committed_for(header.rank) + 1:
                return Code.UNCOMMITTED_CLOSE
            if self.held.announced(header.rank):
                self.held.drop(header.rank)
                self.changes += 1
            self.close_rank(header.rank)
            if self.is_live() and not self.asynchronous:
                self.commit_if_complete()
        elif code == Code.OK and header.kind == ABORT:
            self.remember_abort(header)
        return self.poll(header, sender, answer)

    cdef Code submit_in_step(self, const Commit* header, Buffer** payload) noexcept nogil:
        if self.held.empty():
            self.config.learning_rate = header.learning_rate
        if header.step > self.committed and header.learning_rate != self.config.learning_rate:
            return Code.CONFIG_MISMATCH
        return self.submit(header, payload)

    cdef Code submit_alone(self, const Commit* header, Sender sender, Buffer** body) noexcept nogil:
        cdef Seat* seat = &self.seats[header.rank]
        if header.step < seat.steps:
            return Code.OK
        if header.step - sender.merged != seat.steps or seat.closed:
            return Code.OUT_OF_ORDER
        if not self.held.announced(header.rank):
            seat.held_step, seat.held_rate = header.step, header.learning_rate
        elif seat.held_step != header.step or seat.held_rate != header.learning_rate:
            return Code.CONFLICTING_RETRY
        cdef Code code = self.hold(header, body)
        if code != Code.OK or self.pauses or not self.held.is_complete(header.rank):
            return code
        return self.commit_alone(header.rank)

    cdef Code commit_alone(self, uint32_t rank) noexcept nogil:
        cdef Commit header = self.config
        header.rank, header.step = rank, self.seats[rank].held_step
        header.learning_rate = self.seats[rank].held_rate
        header.kind = <uint32_t>ADD if self.adds else <uint32_t>SUBMIT
        cdef Code code = self.apply(&header, rank, rank + 1)
        if code == Code.OK:
            self.uneven = True
            self.held.drop(rank)
            self.count_steps(rank, header.step + 1)
        return code

    cdef void catch_up(self) noexcept nogil:
        cdef uint32_t rank
        if not (self.opened and self.asynchronous):
            self.commit_if_complete()
            return
        for rank in range(self.config.world):
            if self.held.is_complete(rank):  # A failure drops the rest.
                self.commit_alone(rank)

    cdef void fail_submit(self, Code code, const Commit* header) noexcept with gil:
        # Otherwise the rank's next batch would be taken for a repeat of this one, and lost.
        if self.is_live():
            cause = self.explain(code, header).removeprefix(f"table {self.name!r}: ")
            self.fail(Code.SESSION_FAILED, f"a submit was refused: {cause}")

    cdef Code poll(self, const Commit* header, Sender sender, int64_t* answer) noexcept nogil:
        cdef Code code = self.identify(header, sender)
        answer[0] = self.committed_for(header.rank)
        if code == Code.SESSION_ENDED:
            return self.answer_retired(self.find_retired(header.session), header.kind, answer)
        if code == Code.SESSION_FAILED and header.session == self.config.session:
            if header.kind != SUBMIT:
                return code
            # A step that was applied stays applied, and every rank of one that failed hears why.
            return Code.OK if header.step <= answer[0] else self.failure
        if code != Code.OK:
            return code
        if header.kind == SUBMIT and header.step > answer[0]:
            return Code.WAIT if self.held.is_complete(header.rank) else Code.OUT_OF_ORDER
        if header.kind == CLOSE and self.taken_seats < self.config.world and not self.asynchronous:
            return Code.WAIT
        if header.kind == QUERY and self.staleness >= 0:
            answer[0] = self.slowest - 1
            return Code.WAIT if self.is_too_far_ahead(header.step) else Code.OK
        return Code.OK

    cdef Code poll_pull(self, const Commit* header, Sender sender) noexcept nogil:
        """Whether the table has all that a rank at `header.step` must see."""
        cdef Code code = self.identify(header, sender)
        if code == Code.OK and self.asynchronous:
            return Code.WAIT if self.is_too_far_ahead(header.step) else Code.OK
        if code != Code.OK or header.step <= self.clock:
            return code
        if header.step == self.clock + 1 and self.held.is_complete(header.rank):
            return Code.WAIT
        return Code.OUT_OF_ORDER

    cdef bint is_too_far_ahead(self, int64_t step) noexcept nogil:
        return self.staleness >= 0 and step - self.slowest > self.staleness
