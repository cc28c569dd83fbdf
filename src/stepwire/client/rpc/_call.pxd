from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from csrc.base cimport Node
from csrc.kernels cimport Magnitude, Spread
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
    # Fewer floats than this are quicker to copy along with their keys.
    IN_PLACE_BYTES_MIN = 8 << 10

# A piece is some rows of one table, for one shard.
ctypedef struct Piece:
    uint64_t table  # A section of a directory names the table by this number.
    const uint64_t* keys
    char* floats
    size_t rows
    uint32_t dim
    float learning_rate
    bint by_hash, is_narrow  # A narrow table's floats travel in bfloat16.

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
    uint64_t base  # A pull asks for patches to the reply with this id, unless it is 0.
    bint in_place  # The request has gone out with the places of its floats in the area.
    Magnitude peak  # None of a submit's gradients is larger.
    uint16_t status
    uint64_t reply_tag
    char* reply
    size_t reply_bytes


cdef class Call:
    cdef ShardRequest* requests
    cdef size_t count
    cdef bint started, has_orphans
    cdef object borrowed
    # A packed call's keys are in `split`, and its floats in `packed`.
    cdef object split, packed
    cdef Spread* spreads  # These take a packed pull's rows to the caller's arrays.
    cdef size_t spread_count
    cdef readonly object rows
    cdef readonly bint done
    cdef readonly Py_ssize_t refused_by

    cdef borrow(self, memory)
    cdef list all_borrowed(self)
    cpdef Call again(self)
    cdef Call base_at(self, int64_t step)
    cdef void build_on(self, Call base) noexcept
    cdef void spread_rows(self) noexcept nogil
    cdef bint has_reached(self, Stage stage) noexcept nogil
    cdef bint is_listed(self) noexcept nogil
    cdef bint is_acknowledged(self) noexcept


cdef inline size_t count_pieces(const ShardRequest* request) noexcept nogil:
    return request.pieces_end - request.pieces


cdef inline size_t count_rows(const ShardRequest* request) noexcept nogil:
    cdef size_t n, rows = 0
    for n in range(count_pieces(request)):
        rows += request.pieces[n].rows
    return rows


cdef inline size_t count_floats(const ShardRequest* request) noexcept nogil:
    cdef size_t n, floats = 0
    for n in range(count_pieces(request)):
        floats += request.pieces[n].rows * request.pieces[n].dim
    return floats


cdef inline size_t row_bytes_of(const Piece* piece) noexcept nogil:
    return piece.dim * (2 if piece.is_narrow else 4)


cdef inline size_t float_bytes(const Piece* piece) noexcept nogil:
    return piece.rows * row_bytes_of(piece)


cdef size_t take_rows(
    const ShardRequest* request, Cursor* cursor, size_t* room, Piece* taken
) noexcept nogil
