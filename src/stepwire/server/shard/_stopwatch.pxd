from libc.stdint cimport int64_t

cdef enum:
    BOUNDS = 23

ctypedef struct Timing:
    int64_t steps, took_ns
    int bucket


cdef class Stopwatch:
    cdef bint running
    cdef int64_t began_ns, began_clock, total_ns
    cdef int64_t buckets[BOUNDS + 1]

    cdef void start(self, int64_t clock) noexcept nogil
    cdef bint look(self, int64_t clock, bint holds_chunks, Timing* timing) noexcept nogil
    cdef void add(self, const Timing* timing) noexcept nogil
