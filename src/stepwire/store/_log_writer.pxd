from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.log cimport Appender
from csrc.merge cimport Merge

# The start of a step's record. Its keys follow, then their sums.
ctypedef struct LoggedStep:
    uint64_t table, session
    int64_t step, clock
    uint32_t rank, divisor
    float learning_rate
    uint32_t adds


cdef class LogWriter:
    cdef Appender appender
    cdef public uint64_t full_bytes
    cdef object on_full, on_failure

    cdef void append_step(
        self, const LoggedStep* step, const Merge* merge, uint32_t dim
    ) noexcept nogil
    cdef void end(self) noexcept nogil
    cdef void report(self, int failure) noexcept with gil
