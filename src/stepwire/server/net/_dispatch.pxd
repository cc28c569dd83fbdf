from cpython.object cimport PyObject

from csrc.base cimport Buffer
from stepwire.server.net._connection cimport ClientConnection
from stepwire.server.net._scratch cimport Scratch
from stepwire.wire.native cimport Frame

cdef enum:
    OPS_MAX = 64


cdef class Operation:
    cdef bint only_reads, takes_bytes

    cdef void take(self, ClientConnection connection, Frame* frame, Buffer** body) noexcept nogil


cdef class Dispatcher:
    cdef PyObject* by_op[OPS_MAX]
    cdef dict operations  # The dict keeps alive what `by_op` points to.
    cdef Operation unknown
    cdef Scratch scratch
    cdef size_t frame_bytes_max

    cdef void serve(self, ClientConnection connection) noexcept nogil
    cdef bint receive(self, ClientConnection connection) noexcept nogil
    cdef void refuse_frame(self, ClientConnection connection, Frame* frame) noexcept with gil
