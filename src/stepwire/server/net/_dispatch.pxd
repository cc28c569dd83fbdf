from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from csrc.base cimport Buffer
from stepwire.server.net._connection cimport ClientConnection
from stepwire.server.shard._scratch cimport Scratch
from stepwire.wire.native cimport Frame


cdef class Dispatcher:
    cdef list tables
    cdef object control
    cdef Scratch scratch
    cdef str gone
    cdef size_t frame_bytes_max

    cdef void serve(self, ClientConnection connection) noexcept nogil
    cdef bint receive(self, ClientConnection connection) noexcept nogil
    cdef void refuse_frame(self, ClientConnection connection, Frame* frame) noexcept with gil
    cdef void dispatch(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil
    cdef void take_pull(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil
    cdef PyObject* find_table(self, uint64_t id) noexcept nogil
    cdef void call_control(
        self, ClientConnection connection, Frame* frame, PyObject* table, Buffer* body
    ) noexcept nogil
