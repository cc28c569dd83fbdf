from libc.stdint cimport uint32_t, uint64_t

from csrc.base cimport Buffer, Node
from stepwire.coordinator._steps cimport Sink
from stepwire.server._connection cimport Connection, Request
from stepwire.store._log_writer cimport LogWriter
from stepwire.store._store cimport Store
from stepwire.wire._codec cimport Frame


cdef class ServedRows(Sink):
    cdef Store store
    cdef LogWriter log
    cdef uint64_t table_id
    cdef uint32_t dim
    cdef Node streaming

    cdef Request* hold_pull(
        self, Connection connection, const Frame* frame, Buffer** body, size_t prefix
    ) noexcept nogil
    cdef void start_pull(self, Connection connection, Request* request) noexcept nogil
    cdef bint send_piece(self, Connection connection, Request* request) noexcept nogil
    cdef void finish_pulls(self) noexcept nogil
