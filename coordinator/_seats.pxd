from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.base cimport Buffer
from stepwire.coordinator._steps cimport Steps
from stepwire.wire._codec cimport Commit
from stepwire.wire._codes cimport Code

ctypedef struct Sender:
    uint64_t ticket
    uint64_t connection  # Later connections have higher numbers.


cdef class SeatedSteps(Steps):
    cdef object terms
    cdef uint32_t taken_seats

    cdef bint resume_seat(self, const Commit* header, Sender sender) noexcept nogil
    cdef Code commit(
        self, const Commit* header, Sender sender, Buffer** payload, int64_t* answer
    ) noexcept nogil
    cdef Code poll(self, const Commit* header, Sender sender, int64_t* answer) noexcept nogil
    cdef Code poll_pull(self, const Commit* header, Sender sender) noexcept nogil

    cdef Code identify(self, const Commit* header, Sender sender) noexcept nogil
    cdef void fail_submit(self, Code code, const Commit* header) noexcept with gil
    cdef void vacate(self, uint32_t rank) noexcept nogil
    cdef bint has_connected_rank(self) noexcept
