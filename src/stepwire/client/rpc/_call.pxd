from libc.stdint cimport uint16_t, uint32_t, uint64_t

from csrc.base cimport Node
from csrc.kernels cimport Magnitude
from stepwire.wire.native cimport WireHeader, Frame

cdef enum class Stage:
    NEW, QUEUED, SENT, ANSWERED, CANCELLED

cdef enum class Shape:
    UNASKED  # The call has nothing for this shard.
    BYTES  # The request is `body`, and the reply is kept as it comes.
    PULL  # The reply is rows, for the pieces' `floats`.
    SUBMIT  # The pieces are cut into chunks, with gradients from their `floats`.

cdef enum:
    # With so many sections, a chunk's directory takes a quarter of the smallest frame.
    CHUNK_SECTIONS_MAX = 1024

# A piece is some rows of one table, for one shard.
ctypedef struct Piece:
    uint64_t table  # A section of a directory names the table by this number.
    const uint64_t* keys
    char* floats
    const uint32_t* positions  # The rows lie at these positions in `floats`, or first if NULL.
    size_t rows
    uint32_t dim
    float learning_rate

ctypedef struct Cursor:
    const Piece* piece
    size_t row

# A request is what a call asks of one shard.
ctypedef struct ShardRequest:
    Node node
    Stage stage
    Shape shape
    Frame frame
    WireHeader header  # `session` is 0 where the body has no header.
    const char* body
    size_t body_bytes
    Piece* pieces
    Piece* pieces_end
    size_t chunk_bytes  # One chunk has this much room for keys and gradients.
    Cursor cursor  # The cursor is at the next row that a submit sends, or that a pull receives.
    uint32_t frames_sent
    bint in_place  # The request has gone out with the places of its floats in the area.
    Magnitude peak  # None of a submit's gradients is larger.
    uint16_t status
    uint64_t reply_tag
    char* reply
    size_t reply_bytes


cdef class Call:
    cdef ShardRequest* requests
    cdef size_t count
    cdef bint started
    cdef object borrowed
    cdef readonly object rows
    cdef readonly bint done
    cdef readonly Py_ssize_t refused_by

    cdef borrow(self, memory)
    cdef bint has_reached(self, Stage stage) noexcept nogil
    cdef bint is_acknowledged(self) noexcept


cdef inline size_t count_pieces(const ShardRequest* request) noexcept nogil:
    return request.pieces_end - request.pieces


cdef size_t take_rows(
    const ShardRequest* request, Cursor* cursor, size_t* room, Piece* taken
) noexcept nogil
