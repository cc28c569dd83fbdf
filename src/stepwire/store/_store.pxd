from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.kernels cimport Step
from csrc.merge cimport Merged
from csrc.table cimport Storage as Shared, Table
from stepwire.wire._codes cimport Code


cdef class Storage:
    cdef Shared shared


cdef class Store:
    cdef Table* table  # It is NULL in a plug-in store.
    cdef public str failure
    cdef readonly int64_t first_clock, first_skipped
    cdef Code pull(self, const uint64_t* keys, size_t count, bint initial, char* out) noexcept nogil
    cdef Code apply(self, const Merged* merge, const Step* step) noexcept nogil


cdef class PluginStorage(Storage):
    cdef readonly frozenset offers


cdef class PluginStore(Store):
    cdef PluginStorage storage
    cdef str name
    cdef uint32_t dim
