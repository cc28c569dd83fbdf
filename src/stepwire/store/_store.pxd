from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.kernels cimport Step
from csrc.merge cimport Merge
from stepwire.wire._codes cimport Code


cdef class Store:
    cdef public str failure
    cdef readonly int64_t first_clock
    cdef Code pull(self, const uint64_t* keys, size_t count, bint initial, char* out) noexcept nogil
    cdef void locate(
        self, const uint64_t* keys, size_t count, bint for_step, uint32_t* places
    ) noexcept nogil
    cdef Code gather(
        self, const uint64_t* keys, const uint32_t* places, size_t count, bint initial, char* out
    ) noexcept nogil
    cdef Code apply(self, const Merge* merge, const Step* step) noexcept nogil
