"""The version 1 rules for one table. No I/O, clock or threads: the caller brings all three."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp

from csrc.base cimport Buffer
from csrc.kernels cimport first_not_finite
from csrc.merge cimport Merge, MergeResult, Rows
from stepwire.wire._codec cimport (
    ABORT, CLOSE, QUERY, SUBMIT, Commit, grads_of, keys_of, to_python
)
from stepwire.wire._codes cimport Code

from stepwire.coordinator._events import Closed, Failed, Remembered, Started
from stepwire.coordinator._refusals import Refusal

# Ranks that are ahead wait in memory, so without a cap one job could exhaust the server.
HELD_BYTES_DEFAULT = 4 << 30


cdef class Workspace:
    """The memory that tables share when one thread serves them all."""

    def __cinit__(self, size_t held_bytes_max):
        self.held_bytes_max = held_bytes_max


cdef class Sink:
    """Receives each merged step once, empty ones too. If it fails, `failure` says why.

    In the asynchronous modes the header has the rank, and its own number for the step.
    """

    cdef Code apply(self, const Merge* merge, const Commit* header, int64_t clock) noexcept nogil:
        return Code.UNSUPPORTED


# The held chunks go back to the workspace, so the collector must not take that away first.
@cython.no_gc_clear
cdef class Steps:
    """One table's clock, its session, and the ids of its past sessions.

    `dim` is the only one that sessions may use, or 0 for any.
    """

    def __cinit__(self, str name, uint32_t dim, Workspace workspace not None, Sink sink not None):
        self.name = name
        self.dim = dim
        self.workspace = workspace
        self.sink = sink
        self.committed = -1
        self.causes = {}
        self.held.reset(&workspace.pool)

    def __dealloc__(self):
        self.held.clear()
        free(self.seats)
        free(self.retired)

    @property
    def session(self):
        """The id of the live session, or None."""
        return self.config.session if self.is_live() else None

    @property
    def on_event(self):
        """None, or a function that gets each of `_events.Event` as it happens, and never raises."""
        return self.listener

    @on_event.setter
    def on_event(self, listener):
        self.listener, self.reports = listener, listener is not None

    def abort(self, uint64_t session, str cause):
        """Fails `session`, if it is still the live one."""
        if self.is_live() and session == self.config.session:
            self.fail(Code.SESSION_FAILED, cause)

    def pause(self):
        """Keeps complete steps from being applied until resume(), so that the store holds still."""
        self.pauses += 1

    def resume(self):
        self.pauses -= 1
        self.changes += 1
        if self.is_live() and not self.pauses:
            with nogil:
                self.catch_up()

    cdef bint is_live(self) noexcept nogil:
        return self.config.session != 0 and self.failure == Code.OK

    cdef Code exchange(
        self, const Commit* header, Buffer** payload, int64_t* answer
    ) noexcept nogil:
        """Judges a decoded payload of a raw session. If it keeps the buffer, it sets it to NULL."""
        cdef Code code = Code.OK
        cdef Retired* past
        if header.session != self.config.session:
            past = self.find_retired(header.session)
            if past:
                return self.answer_retired(past, header.kind, answer)
            if not self.is_live() and header.kind == ABORT:
                if not self.prepare_retired():
                    return Code.OUT_OF_MEMORY
                self.remember_abort(header)
                return Code.SESSION_FAILED
            if self.is_live() or header.kind != SUBMIT or header.step != 0:
                return Code.CONFIG_MISMATCH if self.config.session else Code.UNKNOWN_SESSION
            if self.dim and header.dim != self.dim:
                return Code.CONFIG_MISMATCH
            code = self.check_chunk(header, payload[0])  # A refused chunk starts nothing.
            if code == Code.OK:
                code = self.start(header)
            if code != Code.OK:
                return code
            if self.reports:
                self.report_start()

        if (
            self.opened
            or header.world != self.config.world
            or header.dim != self.config.dim
            or header.learning_rate != self.config.learning_rate
            or header.divisor != self.config.divisor
        ):
            return Code.CONFIG_MISMATCH
        if header.kind == ABORT and self.is_live():
            self.remember_abort(header)
        if not self.is_live():
            return Code.SESSION_FAILED

        if header.kind == SUBMIT:
            code = self.submit(header, payload)
        elif header.kind == CLOSE:
            if header.step > self.committed:
                return Code.UNCOMMITTED_CLOSE
            self.close_rank(header.rank)
        answer[0] = self.committed
        return code

    cdef Code start(self, const Commit* header) noexcept nogil:
        """Starts a raw session in place of one that has ended or failed."""
        cdef Seat* seats = <Seat*>calloc(header.world, sizeof(Seat))
        if not seats or not self.prepare_retired():
            free(seats)
            return Code.OUT_OF_MEMORY
        free(self.seats)
        self.seats = seats
        self.config = header[0]
        self.committed = -1
        self.closed_ranks = 0
        self.opened = False
        self.failure = Code.OK
        return Code.OK

    cdef Code submit(self, const Commit* header, Buffer** payload) noexcept nogil:
        if header.step <= self.committed:
            return Code.OK
        if header.step > self.committed + 1 or self.seats[header.rank].closed:
            return Code.OUT_OF_ORDER
        cdef Code code = self.hold(header, payload)
        return self.commit_if_complete() if code == Code.OK else code

    cdef Code hold(self, const Commit* header, Buffer** payload) noexcept nogil:
        cdef Buffer* chunk = payload[0]
        if self.held.announced(header.rank) not in (0, header.chunks):
            return Code.CHUNK_COUNT_CHANGED
        cdef Buffer* twin = self.held.find(header.rank, header.chunk)
        if twin:
            if twin.size == chunk.size and memcmp(twin.bytes(), chunk.bytes(), chunk.size) == 0:
                return Code.OK
            return Code.CONFLICTING_RETRY
        cdef Code code = self.check_chunk(header, chunk)
        if code != Code.OK:
            return code

        cdef Rows rows
        rows.keys = keys_of(chunk.bytes())
        rows.grads = <float*>grads_of(chunk.bytes(), header.rows)
        rows.count = header.rows
        if not self.held.keep(header.rank, header.chunk, header.chunks, chunk, rows):
            return Code.OUT_OF_MEMORY
        payload[0] = NULL
        return Code.OK

    cdef Code check_chunk(self, const Commit* header, Buffer* payload) noexcept nogil:
        cdef size_t count = <size_t>header.rows * header.dim
        cdef size_t at = first_not_finite(grads_of(payload.bytes(), header.rows), count)
        if at < count:
            self.refused_key = keys_of(payload.bytes())[at // header.dim]
            return Code.NOT_FINITE
        if self.held.bytes() + self.held.cost(payload) > self.workspace.held_bytes_max:
            return Code.LIMIT_EXCEEDED
        return Code.OK

    cdef Code commit_if_complete(self) noexcept nogil:
        cdef uint32_t complete = self.held.complete_ranks()
        cdef uint32_t excused = self.closed_ranks if self.opened else 0
        if self.pauses or complete == 0 or complete + excused < self.config.world:
            return Code.OK
        cdef Commit header = self.config
        header.step, header.rank = self.committed + 1, 0
        cdef Code code = self.apply(&header, 0, self.config.world)
        if code == Code.OK:
            self.held.clear()
            self.changes += 1
        return code

    cdef void catch_up(self) noexcept nogil:
        """Applies what became complete during a pause."""
        self.commit_if_complete()

    cdef Code apply(self, Commit* header, uint32_t first_rank, uint32_t end_rank) noexcept nogil:
        """Gives the sink the merged chunks of these ranks, or else fails the session."""
        cdef Merge* merge = &self.workspace.merge
        cdef MergeResult merged = self.held.merge_into(merge, first_rank, end_rank, header.dim)
        cdef Code code = Code.NOT_FINITE if merged == MergeResult.kOverflow else Code.OUT_OF_MEMORY
        if merged == MergeResult.kMerged:
            header.rows, header.chunk, header.chunks = merge.size(), 0, 1
            code = self.sink.apply(merge, header, self.clock)
        if code != Code.OK:
            self.fail_step(code, merged == MergeResult.kMerged, header.step)
            return code
        self.committed += 1
        self.clock += 1
        self.uneven = False
        return Code.OK

    cdef int64_t committed_for(self, uint32_t rank) noexcept nogil:
        """The last step that has been applied, as this rank counts them."""
        return self.committed

    cdef void close_rank(self, uint32_t rank) noexcept nogil:
        if self.seats[rank].closed:
            return
        self.seats[rank].closed = True
        self.closed_ranks += 1
        if self.reports:
            self.report_close(rank)
        if self.closed_ranks == self.config.world:
            self.retire(self.config.session, self.committed, False)
            self.config.session = 0
            self.held.clear()
            self.changes += 1

    cdef void fail(self, Code code, str cause) noexcept:
        self.failure = code
        self.held.clear()
        self.changes += 1
        self.remember(self.config.session, self.committed, cause)
        self.report(Failed(<int>code, cause))

    cdef void fail_step(self, Code code, bint in_sink, int64_t step) noexcept with gil:
        if in_sink:
            cause = self.sink.failure
        elif code == Code.NOT_FINITE:
            cause = (
                f"the gradients of key {self.workspace.merge.overflowed_key()} add up to more than "
                "float32 can hold, so no row was changed; clip or scale them"
            )
        else:
            cause = "there is not enough memory to merge it, so no row was changed"
        self.fail(code, f"step {step} could not be applied: {cause}")

    cdef void remember_abort(self, const Commit* header) noexcept with gil:
        cause = f"rank {header.rank} aborted it"
        if header.session == self.config.session:
            self.fail(Code.SESSION_FAILED, cause)
        else:
            self.remember(header.session, -1, cause)
            self.report(Remembered(header.session, -1, cause))

    cdef bint prepare_retired(self) noexcept nogil:
        if not self.retired:
            self.retired = <Retired*>calloc(RETIRED_MAX, sizeof(Retired))
        return self.retired != NULL

    cdef size_t retire(self, uint64_t session, int64_t committed, bint failed) noexcept nogil:
        """Remembers a session in place of the oldest, and returns that place."""
        cdef size_t place = self.retired_count % RETIRED_MAX
        self.retired[place] = Retired(session, committed, failed)
        self.retired_count += 1
        return place

    cdef void remember(self, uint64_t session, int64_t committed, str cause) noexcept:
        self.causes[self.retire(session, committed, cause is not None)] = cause

    cdef Retired* find_retired(self, uint64_t session) noexcept nogil:
        cdef size_t place
        for place in range(min(self.retired_count, <size_t>RETIRED_MAX)):
            if self.retired[place].session == session:
                return &self.retired[place]
        return NULL

    cdef Code answer_retired(self, Retired* past, uint32_t kind, int64_t* answer) noexcept nogil:
        if past.failed:
            return Code.SESSION_FAILED
        answer[0] = past.committed
        return Code.OK if kind in (QUERY, CLOSE) else Code.SESSION_ENDED

    cdef str explain(self, Code code, const Commit* header):
        """The message for a refusal. Call it before anything else happens to the table."""
        cdef Retired* past = self.find_retired(header.session)
        return Refusal(
            table=self.name,
            header=to_python(header),
            config=to_python(&self.config) if self.config.session else None,
            dim=self.dim,
            opened=self.opened,
            live=self.is_live(),
            committed=self.committed_for(header.rank),
            cause=self.causes[past - self.retired] if past and past.failed else None,
            key=self.refused_key,
            announced=self.held.announced(header.rank),
            held_bytes_max=self.workspace.held_bytes_max,
        ).explain(code)

    cdef void report(self, event) noexcept:
        if self.reports:
            self.listener(event)

    cdef void report_start(self) noexcept with gil:
        self.report(self.started())

    cdef void report_close(self, uint32_t rank) noexcept with gil:
        self.report(Closed(rank))

    cdef object started(self):
        cdef Commit* config = &self.config
        return Started(
            config.session, config.world, config.dim, 0.0 if self.opened else config.learning_rate,
            config.divisor, self.committed, self.opened_terms(),
        )

    cdef object opened_terms(self):
        return None
