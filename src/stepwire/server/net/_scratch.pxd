from stepwire.coordinator._steps cimport Workspace
from stepwire.store._store cimport Storage


cdef class Scratch:
    cdef readonly Workspace workspace
    cdef Storage storage

    cdef void give_back(self, bint others_were_freed) noexcept nogil
    cdef void give_back_all(self) noexcept nogil
