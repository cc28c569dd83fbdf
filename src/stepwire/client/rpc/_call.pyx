"""One request to every shard, and what has come of it."""

from libc.stdint cimport SIZE_MAX, int64_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from csrc.kernels cimport Spread, spread
from stepwire.wire._codes cimport Code
from stepwire.wire.native cimport IS_BASE, KEY_BYTES


cdef class Call:
    """A call is `done` once every shard has answered, or it is `refused_by` one (otherwise -1).

    The driver writes into a call until then, or until it is cancelled.
    """

    def __cinit__(self, uint32_t shards, size_t tables=0):
        """Each shard's request has room for a piece of so many tables."""
        cdef size_t shard
        cdef size_t size = shards * (sizeof(ShardRequest) + tables * sizeof(Piece))
        self.requests = <ShardRequest*>calloc(1, size + tables * sizeof(Spread))
        if not self.requests:
            raise MemoryError
        self.count, self.spreads = shards, <Spread*>(<char*>self.requests + size)
        self.refused_by = -1
        cdef ShardRequest* request
        for shard in range(shards):
            request = &self.requests[shard]
            request.node.init(request)
            request.pieces = request.pieces_end = <Piece*>(self.requests + shards) + shard * tables

    def __dealloc__(self):
        cdef size_t shard
        for shard in range(self.count):
            free(self.requests[shard].reply)
        free(self.requests)

    cdef borrow(self, memory):
        """Keeps an object alive for as long as the call is. The first one costs no container."""
        self.borrowed = memory if self.borrowed is None else (self.borrowed, memory)

    cdef list all_borrowed(self):
        cdef list found = []
        earlier = self.borrowed
        while type(earlier) is tuple:
            earlier, last = earlier
            found.append(last)
        return found if earlier is None else [earlier] + found[::-1]

    cdef bint has_reached(self, Stage stage) noexcept nogil:
        """Whether every request has come this far. One shard's refusal ends the whole call."""
        cdef bint reached = True
        cdef size_t shard
        for shard in range(self.count):
            if self.requests[shard].status:
                self.refused_by = shard
                return True
            reached &= <int>self.requests[shard].stage >= <int>stage
        return reached

    cdef bint is_listed(self) noexcept nogil:
        """Whether some channel has one of the requests."""
        cdef size_t shard
        for shard in range(self.count):
            if not self.requests[shard].node.alone():
                return True
        return False

    cdef bint is_acknowledged(self) noexcept:
        """Whether every shard has taken a step, with no repair between their answers."""
        cdef size_t shard
        cdef ShardRequest* request
        for shard in range(self.count):
            request = &self.requests[shard]
            if request.stage != Stage.ANSWERED or request.status:
                return False
            if request.reply_tag != self.requests.reply_tag:
                return False
        return True

    def has_met_a_repair(self):
        """Whether a step has had its answers, and has to be sent again."""
        if self.refused_by >= 0:
            return self.requests[self.refused_by].status == <uint16_t>Code.SEND_AGAIN
        return self.done and not self.unanswered() and not self.is_acknowledged()

    cpdef Call again(self):
        """Returns a new call that asks the same as this one, which must be done."""
        cdef Call call = Call(self.count)
        cdef ShardRequest* request
        cdef size_t shard
        # The pieces stay in the call that was made first.
        call.borrowed = self.borrowed if isinstance(self.borrowed, Call) else self
        call.packed = self.packed
        call.rows, call.spreads, call.spread_count = self.rows, self.spreads, self.spread_count
        for shard in range(self.count):
            request = &call.requests[shard]
            request[0] = self.requests[shard]
            request.node.init(request)
            request.stage = Stage.ANSWERED if request.shape == Shape.UNASKED else Stage.NEW
            request.status = request.reply_bytes = 0
            request.reply = NULL
            request.in_place = False
        return call

    cdef Call base_at(self, int64_t step):
        """The same pull at an earlier step. The shards keep their replies, to patch them later."""
        cdef Call base = self.again()
        cdef ShardRequest* request
        cdef size_t shard
        base.spread_count = 0
        for shard in range(self.count):
            request = &base.requests[shard]
            request.frame.status, request.header.step = IS_BASE, step
        return base

    cdef void build_on(self, Call base) noexcept:
        """Lets the shards send patches, for those of the base's rows that have all come."""
        cdef ShardRequest* request
        cdef size_t shard
        for shard in range(self.count):
            request = &base.requests[shard]
            if request.stage == Stage.ANSWERED and not request.status:
                self.requests[shard].base = request.frame.request

    cdef void spread_rows(self) noexcept nogil:
        cdef size_t n
        for n in range(self.spread_count):
            spread(&self.spreads[n])

    def reply(self, size_t shard):
        cdef ShardRequest* request = &self.requests[shard]
        return request.reply[:request.reply_bytes] if request.reply else b""

    def status(self, size_t shard):
        return self.requests[shard].status

    def tag(self, size_t shard):
        """Returns the tag of a shard's reply."""
        return self.requests[shard].reply_tag

    def unanswered(self):
        return [s for s in range(self.count) if self.requests[<size_t>s].stage != Stage.ANSWERED]


def call_with_bytes(uint16_t op, list bodies, tables=None, uint64_t tag=0):
    """Sends each shard its body. A shard whose body is None is not asked."""
    cdef Call call = Call(len(bodies))
    cdef ShardRequest* request
    cdef size_t shard
    call.borrowed = tuple(bodies)
    for shard, body in enumerate(bodies):
        request = &call.requests[shard]
        if body is None:
            request.stage = Stage.ANSWERED
            continue
        request.shape, request.body, request.body_bytes = Shape.BYTES, <bytes?>body, len(body)
        request.frame.op, request.frame.tag = op, tag
        request.frame.table = tables[shard] if tables else 0
    return call


cdef size_t take_rows(
    const ShardRequest* request, Cursor* cursor, size_t* room, Piece* taken
) noexcept nogil:
    """Moves the cursor past the rows of one frame, and returns how many pieces they are of.

    The rows take up to `room` bytes, which is left with the rest. `taken`, if given, gets them.
    """
    cdef bint is_submit = request.shape == Shape.SUBMIT
    cdef size_t count = 0, count_max = CHUNK_SECTIONS_MAX if is_submit else SIZE_MAX
    cdef size_t left, rows, row_bytes
    while cursor.piece != request.pieces_end and count < count_max:
        row_bytes = row_bytes_of(cursor.piece) + (KEY_BYTES if is_submit else 0)
        left = cursor.piece.rows - cursor.row
        rows = left if left * row_bytes <= room[0] else room[0] // row_bytes
        if left and not rows:
            break
        if taken:
            taken[count] = part_of(cursor.piece, cursor.row, rows)
        count += 1
        room[0] -= rows * row_bytes
        if rows < left:
            cursor.row += rows
            break
        cursor[0] = Cursor(cursor.piece + 1, 0)
    return count


cdef inline Piece part_of(const Piece* whole, size_t first, size_t rows) noexcept nogil:
    cdef Piece part = whole[0]
    part.keys += first
    part.rows = rows
    part.floats += first * row_bytes_of(whole)
    return part
