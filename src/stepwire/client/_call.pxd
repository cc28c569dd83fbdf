from libc.stdint cimport uint16_t, uint32_t

from csrc.base cimport Node
from stepwire.wire._codec cimport Commit, Frame

cdef enum class Stage:
    NEW, QUEUED, SENT, ANSWERED, CANCELLED

cdef enum class Shape:
    BYTES  # `keys` holds `rows` bytes. The reply is kept as it comes.
    PULL  # The reply is rows, for `floats`.
    SUBMIT  # The body is cut into chunks, with gradients from `floats`.

# What a call asks of one shard.
ctypedef struct Part:
    Node node
    Stage stage
    Shape shape
    Frame frame
    Commit header  # `session` is 0 where the body has no header.
    const char* keys
    char* floats
    const uint32_t* positions  # Of this shard's rows in `floats`. NULL: it has them all, in order.
    size_t rows, rows_per_chunk
    uint32_t dim
    uint32_t frames_sent
    size_t rows_received
    uint16_t status
    char* reply
    size_t reply_bytes


cdef class Call:
    cdef Part* parts
    cdef size_t count
    cdef bint started
    cdef object borrowed
    cdef readonly object rows
    cdef readonly bint done
    cdef readonly Py_ssize_t refused_by

    cdef bint has_reached(self, Stage stage) noexcept nogil
