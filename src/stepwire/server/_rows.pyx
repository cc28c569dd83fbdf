"""A table's store as the loop uses it: rows stream out as fast as each reader takes them."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from csrc.base cimport Buffer
from csrc.kernels cimport Step
from csrc.merge cimport Merge
from stepwire.coordinator._steps cimport ADD, Sink
from stepwire.server._connection cimport Connection, Request
from stepwire.store._log_writer cimport LoggedStep
from stepwire.store._store cimport Store
from stepwire.wire._codec cimport KEY_BYTES, Commit, Frame
from stepwire.wire._codes cimport Code, Op

cdef enum:
    # Small pieces let the reader copy one while we gather the next, but a socket pays for each.
    RING_PIECE_BYTES = 32 << 10
    SOCKET_PIECE_BYTES = 255 << 10
    # A long pull goes in pieces that the helper threads can share, yet keep in their caches.
    LONG_PULL_BYTES = 256 << 10
    PIECE_BYTES_MAX = 512 << 10
    # Keys are looked up this many at a time, which holds the loop for a millisecond or two.
    LOCATED_KEYS_MAX = 128 << 10


cdef class ServedRows(Sink):
    """A pull is gathered straight into its reply, piece by piece.

    It is still atomic: before a step changes any row, the rest of every pull that has begun is
    gathered into its connection's backlog.
    """

    def __cinit__(self, Store store not None, uint32_t dim):
        self.store = store
        self.dim = dim
        self.streaming.init(NULL)

    cdef Code apply(self, const Merge* merge, const Commit* header, int64_t clock) noexcept nogil:
        cdef Step step = Step(clock, header.learning_rate, header.divisor, header.kind == ADD)
        cdef LoggedStep logged
        self.finish_pulls()
        cdef Code code = self.store.apply(merge, &step)
        if code != Code.OK:
            with gil:
                self.failure = self.store.failure
        elif self.log is not None:
            logged = LoggedStep(
                self.table_id, header.session, header.step, clock, header.rank, step.divisor,
                step.learning_rate, step.adds,
            )
            self.log.append_step(&logged, merge, self.dim)
        return code

    cdef Request* hold_pull(
        self, Connection connection, const Frame* frame, Buffer** body, size_t prefix
    ) noexcept nogil:
        """Takes a pull whose keys follow `prefix` bytes. NULL: it has been refused instead."""
        cdef size_t keys = (body[0].size - prefix) // KEY_BYTES
        cdef size_t room = min(keys, <size_t>LOCATED_KEYS_MAX) * sizeof(uint32_t)
        cdef Request* request = connection.hold(frame, body, room)
        if request:
            request.rows = <PyObject*>self
            request.keys = <const uint64_t*>(request.body.bytes() + prefix)
            request.rows_left, request.located = keys, 0
        return request

    cdef void start_pull(self, Connection connection, Request* request) noexcept nogil:
        self.streaming.append(&request.by_table)
        connection.streaming.append(&request.by_connection)
        connection.rouse()

    cdef bint send_piece(self, Connection connection, Request* request) noexcept nogil:
        """Sends one frame of rows. True if that ends the request, which is then released."""
        cdef size_t row_bytes = self.dim * sizeof(float)
        cdef size_t piece_bytes = SOCKET_PIECE_BYTES
        if connection.link.stream.in_memory:
            piece_bytes = RING_PIECE_BYTES
        if request.rows_left * row_bytes > LONG_PULL_BYTES:
            piece_bytes = max(piece_bytes, request.rows_left * row_bytes // 2)
            piece_bytes = min(piece_bytes, <size_t>PIECE_BYTES_MAX)
        if not request.located:
            locate(self.store, request)
        cdef size_t rows = min(request.located, max(piece_bytes // row_bytes, <size_t>1))
        cdef Frame frame = Frame(rows * row_bytes, request.frame.op, 0, request.frame.request, 0, 0)
        cdef char* out = NULL
        cdef Code code
        if not connection.link.failure:
            out = connection.link.claim(frame.length)
        if out:
            code = self.store.gather(
                request.keys, request.places, rows, frame.op != <uint16_t>Op.PULL, out
            )
            if code == Code.OK:
                connection.link.post(&frame)
                request.keys += rows
                request.places += rows
                request.rows_left -= rows
                request.located -= rows
                if request.rows_left:
                    return False
            else:
                with gil:
                    connection.refuse(frame, code, self.store.failure)
        connection.release(request)
        return True

    cdef void finish_pulls(self) noexcept nogil:
        cdef Request* request
        while not self.streaming.alone():
            request = <Request*>self.streaming.first()
            finish_pull(self, <Connection>request.connection, request)


cdef void locate(Store store, Request* request) noexcept nogil:
    cdef bint for_step = request.frame.op == <uint16_t>Op.PULL_SESSION
    request.places = <uint32_t*>(request + 1)
    request.located = min(request.rows_left, <size_t>LOCATED_KEYS_MAX)
    store.locate(request.keys, request.located, for_step, request.places)


cdef void finish_pull(ServedRows rows, Connection connection, Request* request) noexcept nogil:
    cdef size_t rest_bytes = request.rows_left * rows.dim * sizeof(float)
    connection.rouse()
    if connection.link.unsent_bytes() + rest_bytes <= connection.backlog_bytes_max:
        while not rows.send_piece(connection, request):
            pass
        return
    with gil:
        connection.refuse(
            request.frame,
            Code.LIMIT_EXCEEDED,
            f"the table had to change while {rest_bytes:,} bytes of this pull were unread, and "
            f"the server keeps at most {connection.backlog_bytes_max:,} for a client; pull fewer "
            "keys at a time, or raise the server's limit backlog_bytes",
        )
    connection.release(request)
