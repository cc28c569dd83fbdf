from libc.stdint cimport int64_t, uint64_t

from csrc.base cimport span
from csrc.table cimport TableChange
from stepwire.coordinator.native cimport MergedStep


cdef class Journal:
    cdef bint keeps_events, keeps_sums

    cdef bint record_step(self, const MergedStep& step) noexcept nogil
    cdef void record_and_write(
        self, const MergedStep& step, span[TableChange] changes
    ) noexcept nogil
    cdef void record_confirmation(self, uint64_t lead_id, int64_t step) noexcept nogil
