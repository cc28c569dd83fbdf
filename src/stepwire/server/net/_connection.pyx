"""One client's connection: its replies, and its requests that are yet to be answered."""

from cpython.object cimport PyObject
from libc.errno cimport ECONNABORTED
from libc.stdint cimport int64_t, uint16_t, uint64_t

from csrc.base cimport Buffer
from stepwire.coordinator._steps cimport Workspace
from stepwire.transports._links cimport Link
from stepwire.wire.native cimport Frame
from stepwire.wire._codes cimport Code, Op

cdef enum:
    # Rows stop at the backlog limit. The spare bytes leave room for the refusal and short replies.
    SPARE_BACKLOG_BYTES = 4 << 20


cdef class ClientConnection:
    """Only the loop's thread uses a connection. `seats` has a ticket by table id and rank."""

    def __cinit__(
        self, Link link not None, uint64_t number, Workspace workspace, size_t backlog_bytes
    ):
        self.owner, self.link = link, link.owned.get()
        self.number = number
        self.workspace = workspace
        self.backlog_bytes_max = backlog_bytes
        self.seats = {}
        self.parked.init(NULL)
        self.streaming.init(NULL)
        self.in_all.init(<void*>self)
        self.in_awake.init(<void*>self)

    @property
    def channel(self):
        return self.link.channel

    def cut_off(self):
        """Sends nothing more, even for the request in hand."""
        self.link.failure = ECONNABORTED

    def accept_area(self):
        """Maps the area that the client has offered. False if that cannot be done."""
        self.link.stream.accept_area()
        return self.link.stream.area.get() != NULL

    def reply(
        self, uint16_t op, uint64_t request, uint16_t status, bytes body not None, uint64_t tag=0
    ):
        self.send(Frame(len(body), op, status, request, 0, tag), body)

    cdef void wake(self) noexcept nogil:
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
        frame.table = 0
        self.link.post_copy(frame, body)
        self.wake()

    cdef void answer(self, Frame frame, int64_t committed, uint64_t epoch) noexcept nogil:
        frame.length, frame.status = sizeof(committed), 0
        frame.tag = epoch if frame.op == <uint16_t>Op.STEP else 0
        self.send(frame, <const char*>&committed)

    cdef void refuse(self, Frame frame, Code code, str message) noexcept:
        cdef bytes body = message.encode(errors="backslashreplace")
        frame.length, frame.status, frame.tag = len(body), <uint16_t>code, 0
        if <Op>frame.op == Op.STEP and frame.request == self.link.frame.request:
            self.refused_step = frame.request
        self.send(frame, body)

    cdef void refuse_with(self, Frame frame, int status, const char* message) noexcept with gil:
        """As refuse(), for code that runs without the GIL."""
        self.refuse(frame, <Code>status, message.decode())

    cdef void break_off(self, str fault) noexcept:
        """Has the loop drop the connection, once nothing up the stack is using it."""
        self.fault = fault
        self.link.flush()
        self.link.failure = ECONNABORTED
        self.wake()

    cdef PendingRequest* keep(self, const Frame* frame, Buffer** body, size_t room) noexcept nogil:
        """Keeps a request for later, with `body` if given, and `room` spare bytes after it.

        Returns NULL if the request has been refused instead.
        """
        cdef size_t size = sizeof(PendingRequest) + room + (body[0].capacity if body else 0)
        cdef Buffer* memory = NULL
        if self.backlog_bytes + size <= self.backlog_bytes_max:
            memory = self.workspace.shared.pool.take(sizeof(PendingRequest) + room)
        if not memory:
            refuse_to_keep(self, frame, size)
            return NULL
        cdef PendingRequest* request = <PendingRequest*>memory.bytes()
        request.by_session.init(request)
        request.by_connection.init(request)
        request.connection, request.memory, request.frame = <PyObject*>self, memory, frame[0]
        request.body = request.base = request.kept = NULL
        request.section = request.sections_end = NULL
        if body:
            request.body = body[0]
            body[0] = NULL
        self.backlog_bytes += size
        return request

    cdef void release(self, PendingRequest* request) noexcept nogil:
        while request.section != request.sections_end:
            request.section.by_table.leave()
            request.section += 1
        request.by_session.leave()
        request.by_connection.leave()
        self.backlog_bytes -= request.memory.size + (request.body.capacity if request.body else 0)
        self.workspace.shared.pool.give(request.body)
        self.workspace.shared.pool.give(request.base)
        self.workspace.shared.pool.give(request.kept)
        self.workspace.shared.pool.give(request.memory)

    cdef void keep_base(self, Base base) noexcept nogil:
        """Takes its buffers, in place of the oldest base's if there are too many."""
        cdef Base* oldest = &self.bases[self.bases_kept % BASES_MAX]
        forget(self, oldest)
        oldest[0] = base
        self.bases_kept += 1

    cdef Base take_base(self, uint64_t request) noexcept nogil:
        """The result's buffers are the caller's. They are NULL unless the base is still kept."""
        cdef Base found = Base(0, NULL, NULL, 0)
        cdef size_t n
        for n in range(BASES_MAX):
            if self.bases[n].request == request:
                found, self.bases[n] = self.bases[n], found
                break
        return found

    cdef void age_bases(self, int ticks) noexcept nogil:
        cdef size_t n
        for n in range(min(self.bases_kept, <size_t>BASES_MAX)):
            self.bases[n].ticks += ticks
            if self.bases[n].ticks > BASE_TICKS_MAX:
                forget(self, &self.bases[n])

    cdef void release_all(self) noexcept nogil:
        self.age_bases(BASE_TICKS_MAX + 1)
        while not self.parked.alone():
            self.release(<PendingRequest*>self.parked.first())
        while not self.streaming.alone():
            self.release(<PendingRequest*>self.streaming.first())
        self.workspace.shared.pool.give(self.incoming)
        self.incoming = NULL


cdef void forget(ClientConnection connection, Base* base) noexcept nogil:
    connection.workspace.shared.pool.give(base.body)
    connection.workspace.shared.pool.give(base.rows)
    base[0] = Base(0, NULL, NULL, 0)


cdef void refuse_to_keep(
    ClientConnection connection, const Frame* frame, size_t size
) noexcept with gil:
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
