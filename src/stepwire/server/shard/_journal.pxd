from csrc.base cimport span
from csrc.table cimport TableChange
from stepwire.coordinator.native cimport MergedStep


cdef class Journal:
    cdef bint logs_steps

    cdef bint record_step(self, const MergedStep& step) noexcept nogil
    cdef void record_and_write(
        self, const MergedStep& step, span[TableChange] changes
    ) noexcept nogil
