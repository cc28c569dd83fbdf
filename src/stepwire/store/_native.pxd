from csrc.table cimport TableSettings
from stepwire.store._store cimport Storage, Store


cdef class NativeStorage(Storage):
    cdef bint is_default

    cdef str describe_limit(self)


cdef class NativeStore(Store):
    cdef readonly object settings
    cdef NativeStorage storage
    cdef TableSettings converted
    cdef size_t snapshots
    cdef bint is_discarded  # The rows go with the store's last snapshot.

    cdef str explain_shortage(self)
