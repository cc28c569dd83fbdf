from libc.stdint cimport uint64_t

from csrc.table cimport StepResult, TableSettings
from stepwire.store._store cimport Storage, Store
from stepwire.wire._codes cimport Code


cdef class NativeStorage(Storage):
    cdef readonly object max_memory
    cdef bint is_default

    cdef str describe_limit(self)


cdef class NativeStore(Store):
    cdef readonly object settings
    cdef NativeStorage storage
    cdef TableSettings converted
    cdef uint64_t first_version
    cdef size_t snapshots
    cdef bint is_discarded  # Its rows go with its last snapshot.
    cdef readonly dict changes_since  # By a checkpoint's id.

    cdef Code refuse_step(self, StepResult result) noexcept with gil
    cdef str explain_shortage(self)
