from libc.stdint cimport uint32_t

from csrc.base cimport Array, Buffer, Node
from csrc.table cimport TableChange
from stepwire.server.net._connection cimport ClientConnection, PendingRequest
from stepwire.store._store cimport Store
from stepwire.wire.native cimport Directory, Frame

cdef enum:
    TABLES_AT_ONCE = 256


cdef class ServedRows:
    cdef Store store
    cdef uint32_t dim
    cdef Node streaming
    cdef Array[TableChange] changes  # For the steps of the sessions that it leads.

    cdef bint add_to(
        self, PendingRequest* pull, const Directory* directory, size_t position
    ) noexcept nogil
    cdef void finish_pulls(self) noexcept nogil


cdef PendingRequest* keep_pull(
    ClientConnection connection, const Frame* frame, Buffer** body, const Directory* directory
) noexcept nogil
cdef void start_pull(ClientConnection connection, PendingRequest* pull) noexcept nogil
cdef bint send_piece(ClientConnection connection, PendingRequest* pull) noexcept nogil
