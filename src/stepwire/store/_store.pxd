from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.kernels cimport Step
from csrc.merge cimport Merged
from csrc.table cimport StepResult, Storage as Shared, Table
from stepwire.wire._codes cimport Code


cdef class Storage:
    cdef Shared shared
    cdef readonly object capabilities, max_memory


cdef class Store:
    cdef Table* table  # The capability RESERVE is this table, for csrc/table/multi_table.hpp.
    cdef public str failure
    cdef readonly int64_t first_clock, first_skipped
    cdef Code pull(self, const uint64_t* keys, size_t count, bint initial, char* out) noexcept nogil
    cdef Code apply(self, const Merged* merge, const Step* step) noexcept nogil
    cdef Code refuse_step(self, StepResult result) noexcept with gil


cdef class PluginStore(Store):
    cdef Storage storage
    cdef str name
    cdef uint32_t dim
