from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.base cimport Buffer, BufferPool
from csrc.merge cimport HeldChunks, Merge
from stepwire.wire._codec cimport Commit
from stepwire.wire._codes cimport Code

cdef enum:
    RETIRED_MAX = 1024
    # A kind that only a sink sees: the step holds changes to add to the rows, and not gradients.
    ADD = 4

ctypedef struct Seat:
    uint64_t ticket  # Of the newest open; 0 until the seat is first taken.
    uint64_t client
    uint64_t connection  # The newest that has used the ticket.
    bint connected, closed
    # The rest is for the asynchronous modes.
    int64_t steps
    uint64_t series  # The ticket of the open from which `steps` counts.
    int64_t held_step
    float held_rate

ctypedef struct Retired:
    uint64_t session
    int64_t committed
    bint failed


cdef class Workspace:
    cdef BufferPool pool
    cdef Merge merge
    cdef readonly size_t held_bytes_max


cdef class Sink:
    cdef public str failure
    cdef Code apply(self, const Merge* merge, const Commit* header, int64_t clock) noexcept nogil


cdef class Steps:
    cdef readonly str name
    cdef public int64_t clock  # Set only before the first session, for a store that has steps.
    cdef readonly int64_t committed
    cdef readonly bint opened
    # The last step was asynchronous, so other shards may have had more steps, or fewer.
    cdef public bint uneven
    # Grows whenever a reply that was told to wait may have become ready.
    cdef uint64_t changes
    cdef Workspace workspace
    cdef Sink sink
    cdef uint32_t dim
    cdef Commit config
    cdef Code failure
    cdef Seat* seats
    cdef uint32_t closed_ranks
    cdef uint32_t pauses
    cdef HeldChunks held
    cdef Retired* retired
    cdef size_t retired_count
    cdef dict causes
    cdef uint64_t refused_key
    cdef object listener
    cdef bint reports

    cdef Code exchange(self, const Commit* header, Buffer** payload, int64_t* answer) noexcept nogil
    cdef str explain(self, Code code, const Commit* header)

    cdef bint is_live(self) noexcept nogil
    cdef Code start(self, const Commit* header) noexcept nogil
    cdef Code submit(self, const Commit* header, Buffer** payload) noexcept nogil
    cdef Code hold(self, const Commit* header, Buffer** payload) noexcept nogil
    cdef Code check_chunk(self, const Commit* header, Buffer* payload) noexcept nogil
    cdef Code commit_if_complete(self) noexcept nogil
    cdef void catch_up(self) noexcept nogil
    cdef Code apply(self, Commit* header, uint32_t first_rank, uint32_t end_rank) noexcept nogil
    cdef int64_t committed_for(self, uint32_t rank) noexcept nogil
    cdef void close_rank(self, uint32_t rank) noexcept nogil
    cdef void fail(self, Code code, str cause) noexcept
    cdef void fail_step(self, Code code, bint in_sink, int64_t step) noexcept with gil
    cdef void remember_abort(self, const Commit* header) noexcept with gil
    cdef bint prepare_retired(self) noexcept nogil
    cdef size_t retire(self, uint64_t session, int64_t committed, bint failed) noexcept nogil
    cdef void remember(self, uint64_t session, int64_t committed, str cause) noexcept
    cdef Retired* find_retired(self, uint64_t session) noexcept nogil
    cdef Code answer_retired(self, Retired* past, uint32_t kind, int64_t* answer) noexcept nogil

    cdef void report(self, event) noexcept
    cdef void report_start(self) noexcept with gil
    cdef void report_close(self, uint32_t rank) noexcept with gil
    cdef object started(self)
    cdef object opened_terms(self)
