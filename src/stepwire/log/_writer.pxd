from libc.stdint cimport int64_t, uint64_t

from csrc.log cimport Appender
from stepwire.coordinator.native cimport MergedStep


cdef class LogWriter:
    cdef Appender appender
    cdef public uint64_t full_bytes
    cdef object on_full, on_failure

    cdef void append_step(self, const MergedStep* step) noexcept nogil
    cdef void append_confirmation(self, uint64_t table, int64_t step) noexcept nogil
    cdef void sync_now(self) noexcept nogil
    cdef void check(self) noexcept nogil
    cdef void report(self, int failure) noexcept with gil
