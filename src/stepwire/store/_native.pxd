from libc.stdint cimport uint64_t

from csrc.base cimport Crew
from csrc.table cimport Budget, Table, TableSettings
from stepwire.store._store cimport Store


cdef class NativeStorage:
    cdef Crew crew
    cdef Budget budget


cdef class NativeStore(Store):
    cdef readonly object settings
    cdef Table* table
    cdef NativeStorage storage
    cdef TableSettings converted
    cdef uint64_t first_version

    cdef str explain_shortage(self)
