"""The memory that a server keeps between requests: counted, and given back when it lies idle."""

from stepwire.coordinator._steps cimport Workspace
from stepwire.store._store cimport Storage

cdef extern from *:
    """
    #include <malloc.h>
    #ifndef __GLIBC__
    #define malloc_trim(pad) 0
    #endif
    """
    int malloc_trim(size_t pad) noexcept nogil

cdef enum:
    # malloc_trim() walks the whole process's heap, which is not worth it for less.
    TRIM_BYTES_MIN = 1 << 20


cdef class Scratch:
    """Joins the coordinator's buffers and the storage's arrays in the storage's budget."""

    def __cinit__(self, Storage storage not None, size_t held_bytes_max):
        self.storage = storage
        self.workspace = Workspace(held_bytes_max)
        self.workspace.count_in(&storage.shared.budget, storage)
        self.workspace.shared.threads = &storage.shared.threads

    cdef void give_back(self, bint others_were_freed) noexcept nogil:
        """Frees what has not been needed since the last call."""
        cdef size_t before = self.storage.shared.budget.scratch
        self.workspace.shared.trim()
        self.storage.shared.trim()
        if others_were_freed or before - self.storage.shared.budget.scratch >= TRIM_BYTES_MIN:
            malloc_trim(0)  # glibc would keep the freed pages.

    cdef void give_back_all(self) noexcept nogil:
        """Frees all the scratch, for when memory is short between two requests."""
        self.give_back(False)
        self.give_back(False)
