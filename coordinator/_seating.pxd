from libc.stdint cimport int64_t, uint32_t, uint64_t

from stepwire.coordinator._steps cimport Steps
from stepwire.wire._codec cimport Commit
from stepwire.wire._codes cimport Code

ctypedef struct Sender:
    uint64_t ticket
    uint64_t connection  # Later connections have higher numbers.
    uint32_t merged  # How many steps before its own an asynchronous submit includes.


cdef class Seating(Steps):
    cdef readonly object terms
    cdef dict fenced  # Tickets, oldest first.
    cdef object newest_connections  # Of each client's opens, least recent first.
    cdef uint32_t taken_seats
    cdef readonly bint asynchronous
    cdef bint adds
    cdef int64_t staleness  # Negative: no rank waits for the slowest.
    # Kept only with a staleness: the fewest steps of any open seat, and how many seats have those.
    cdef int64_t slowest
    cdef uint32_t slowest_seats

    cdef begin(self, const Commit* config, object terms, int64_t committed)
    cdef level(self, int64_t clock)
    cdef seat(self, event)
    cdef fence(self, uint64_t ticket)
    cdef bint has_connected_rank(self) noexcept
    cdef void vacate(self, uint32_t rank) noexcept nogil
    cdef Code identify(self, const Commit* header, Sender sender) noexcept nogil
    cdef bint resume_seat(self, const Commit* header, Sender sender) noexcept nogil
    cdef void count_steps(self, uint32_t rank, int64_t steps) noexcept nogil
    cdef void leave_slowest(self, int64_t steps) noexcept nogil
    cdef void find_slowest(self) noexcept nogil
