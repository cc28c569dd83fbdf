from libc.stdint cimport int64_t, uint32_t

from csrc.base cimport Buffer
from stepwire.coordinator._seating cimport Seating, Sender
from stepwire.wire._codec cimport Commit
from stepwire.wire._codes cimport Code


cdef class SeatedSteps(Seating):
    cdef Code commit(
        self, const Commit* header, Sender sender, Buffer** payload, int64_t* answer
    ) noexcept nogil
    cdef Code poll(self, const Commit* header, Sender sender, int64_t* answer) noexcept nogil
    cdef Code poll_pull(self, const Commit* header, Sender sender) noexcept nogil

    cdef Code submit_in_step(self, const Commit* header, Buffer** payload) noexcept nogil
    cdef Code submit_alone(self, const Commit* header, Sender sender, Buffer** body) noexcept nogil
    cdef Code commit_alone(self, uint32_t rank) noexcept nogil
    cdef void fail_submit(self, Code code, const Commit* header) noexcept with gil
    cdef bint is_too_far_ahead(self, int64_t step) noexcept nogil
