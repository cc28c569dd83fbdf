from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.log cimport Appender

# The start of a step's record. A LoggedTable follows for each of its tables, then all their keys,
# and then all their sums.
ctypedef struct LoggedStep:
    uint64_t lead, session
    int64_t step
    uint64_t stamp
    uint32_t rank, divisor, adds, tables

ctypedef struct LoggedTable:
    uint64_t table
    int64_t clock
    uint32_t rows, dim
    float learning_rate
    uint32_t flags

cdef enum:
    SKIPPED = 1
    UNDOABLE = 2


cdef class LogWriter:
    cdef Appender appender
    cdef public uint64_t full_bytes
    cdef object on_full, on_failure

    cdef void begin_step(self, const LoggedStep* step, size_t rows, size_t floats) noexcept nogil
    cdef void sync_now(self) noexcept nogil
    cdef void check(self) noexcept nogil
    cdef void report(self, int failure) noexcept with gil
