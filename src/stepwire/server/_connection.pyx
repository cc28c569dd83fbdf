"""One client's connection: its replies, and its requests that are yet to be answered."""

from cpython.object cimport PyObject
from libc.errno cimport ECONNABORTED
from libc.stdint cimport int64_t, uint16_t, uint64_t

from csrc.base cimport Buffer
from stepwire.coordinator._steps cimport Workspace
from stepwire.transports._link cimport Link
from stepwire.wire._codec cimport ANSWER_BYTES, Frame, encode_answer
from stepwire.wire._codes cimport Code, Op

cdef enum:
    # Rows stop at the backlog limit. This leaves room to say so, and for other short replies.
    SPARE_BACKLOG_BYTES = 4 << 20


cdef class Connection:
    """Only the loop's thread may use it. `seats` maps a table and a rank to the ticket held."""

    def __cinit__(self, Link link, uint64_t number, Workspace workspace, size_t backlog_bytes):
        self.link = link
        self.number = number
        self.workspace = workspace
        self.backlog_bytes_max = backlog_bytes
        self.seats = {}
        self.parked.init(NULL)
        self.streaming.init(NULL)
        self.in_all.init(<void*>self)
        self.in_awake.init(<void*>self)

    def reply(self, uint16_t op, uint64_t request, uint16_t status, bytes body not None):
        self.send(Frame(len(body), op, status, request, 0, 0), body)

    cdef void rouse(self) noexcept nogil:
        """Has the loop serve this connection in its next round."""
        if self.in_awake.alone() and not self.dropped:
            self.link.stream.wake(False)
            self.awake_list.append(&self.in_awake)

    cdef void send(self, Frame frame, const char* body) noexcept nogil:
        if self.dropped or self.link.failure:
            return
        if self.link.unsent_bytes() > self.backlog_bytes_max + SPARE_BACKLOG_BYTES:
            with gil:
                self.break_off(
                    f"it left over {self.backlog_bytes_max:,} bytes of replies unread (the limit "
                    "backlog_bytes)"
                )
            return
        frame.table = frame.ticket = 0
        self.link.post_copy(frame, body)
        self.rouse()

    cdef void answer(self, Frame frame, int64_t committed) noexcept nogil:
        cdef char body[ANSWER_BYTES]
        encode_answer(committed, body)
        frame.length, frame.status = ANSWER_BYTES, 0
        self.send(frame, body)

    cdef void refuse(self, Frame frame, Code code, str message) noexcept:
        cdef bytes body = message.encode(errors="backslashreplace")
        frame.length, frame.status = len(body), <uint16_t>code
        if frame.op == <uint16_t>Op.COMMIT and frame.request == self.link.frame.request:
            self.refused_commit = frame.request
        self.send(frame, body)

    cdef void break_off(self, str fault) noexcept:
        """Has the loop drop the connection, once nothing up the stack is using it."""
        self.fault = fault
        self.link.flush()
        self.link.failure = ECONNABORTED
        self.rouse()

    cdef Request* hold(self, const Frame* frame, Buffer** body, size_t room) noexcept nogil:
        """Keeps a request for later, with `body` if given, and `room` spare bytes after it.

        NULL: it has been refused instead.
        """
        cdef size_t size = sizeof(Request) + room + (body[0].capacity if body else 0)
        cdef Buffer* memory = NULL
        if self.backlog_bytes + size <= self.backlog_bytes_max:
            memory = self.workspace.pool.take(sizeof(Request) + room)
        if not memory:
            refuse_to_hold(self, frame, size)
            return NULL
        cdef Request* request = <Request*>memory.bytes()
        request.by_table.init(request)
        request.by_connection.init(request)
        request.connection, request.memory, request.frame = <PyObject*>self, memory, frame[0]
        request.body = NULL
        if body:
            request.body = body[0]
            body[0] = NULL
        self.backlog_bytes += size
        return request

    cdef void release(self, Request* request) noexcept nogil:
        request.by_table.leave()
        request.by_connection.leave()
        self.backlog_bytes -= request.memory.size + (request.body.capacity if request.body else 0)
        self.workspace.pool.give(request.body)
        self.workspace.pool.give(request.memory)

    cdef void release_all(self) noexcept nogil:
        while not self.parked.alone():
            self.release(<Request*>self.parked.first())
        while not self.streaming.alone():
            self.release(<Request*>self.streaming.first())
        self.workspace.pool.give(self.incoming)
        self.incoming = NULL


cdef void refuse_to_hold(Connection connection, const Frame* frame, size_t size) noexcept with gil:
    if connection.backlog_bytes + size <= connection.backlog_bytes_max:
        connection.refuse(
            frame[0],
            Code.OUT_OF_MEMORY,
            "the server has no memory left to keep this request; wait for the others first",
        )
        return
    connection.refuse(
        frame[0],
        Code.LIMIT_EXCEEDED,
        f"this client's unanswered requests would pass {connection.backlog_bytes_max:,} bytes; "
        "wait for some, or raise the server's limit backlog_bytes",
    )
