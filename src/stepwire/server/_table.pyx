"""One table on the data path: payloads go to its steps, and replies wait here for other ranks."""

from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from csrc.base cimport Buffer, Node
from stepwire.coordinator._seating cimport Sender
from stepwire.coordinator._seats cimport SeatedSteps
from stepwire.coordinator._steps cimport Seat
from stepwire.server._connection cimport Connection, Request
from stepwire.server._rows cimport ServedRows
from stepwire.server._stopwatch cimport Stopwatch
from stepwire.store._log_writer cimport LogWriter
from stepwire.wire._codec cimport (
    COMMIT_BYTES, KEY_BYTES, SUBMIT, Commit, Frame, decode_header, decode_payload, explain_payload
)
from stepwire.wire._codes cimport Code, Op


cdef class ServedTable:
    """Only the loop's thread may use it. Python code that changes `steps` then calls settle()."""

    def __cinit__(self, uint64_t id, str name, settings, str group, store, workspace):
        self.id = id
        self.settings = settings
        self.group = group
        self.store = store
        self.rows = ServedRows(store, settings.dim)
        self.steps = SeatedSteps(name, settings.dim, workspace, self.rows)
        self.steps.clock = store.first_clock
        self.stopwatch = Stopwatch()
        self.watchers = {}  # As a set that keeps its order.
        self.parked.init(NULL)

    @property
    def synchronous(self):
        """False if the latest step lets the shards' clocks differ."""
        return not self.steps.uneven

    @property
    def has_connected_rank(self):
        return self.steps.is_live() and self.steps.has_connected_rank()

    @property
    def is_waiting(self):
        """Whether a step has begun, or a reply waits for other ranks."""
        return not (self.steps.held.empty() and self.parked.alone())

    @property
    def world(self):
        """Of the live session, raw or opened, or 0."""
        return self.steps.config.world if self.steps.is_live() else 0

    def disconnected_ranks(self):
        """Those that have opened and not closed, and whose connection is gone."""
        cdef uint32_t rank
        cdef Seat* seat
        ranks = []
        for rank in range(self.world):
            seat = &self.steps.seats[rank]
            if seat.ticket and not (seat.connected or seat.closed):
                ranks.append(rank)
        return ranks

    def drop(self):
        """Leaves no request that reads its store, or waits for it. It may have no session."""
        self.finish_pulls()
        self.dropped = True
        self.call_watchers()

    def replace(self, settings, str group, store):
        """Ends the session, and serves another store of the same dim from that store's clock."""
        self.finish_pulls()
        self.steps.abort(self.steps.session or 0, "a checkpoint was loaded into the table")
        self.stopwatch.cancel()
        self.settings, self.group = settings, group
        self.store = self.rows.store = store
        self.steps.clock, self.steps.uneven = store.first_clock, False
        self.settle()

    def log_to(self, LogWriter writer not None):
        """Each step is appended there once it is applied, and before it is answered."""
        self.rows.log, self.rows.table_id = writer, self.id

    def settle(self):
        """Sends the replies that need wait no longer."""
        self.review_parked()

    def finish_pulls(self):
        """Call this before changing rows outside a step, so that pulls stay atomic."""
        with nogil:
            self.rows.finish_pulls()

    def watch(self, callback):
        """Calls `callback` once, when the session next changes."""
        self.watchers[callback] = None
        self.watched = True

    def unwatch(self, callback):
        self.watchers.pop(callback, None)

    def wake_watchers(self):
        self.call_watchers()

    cdef void take_payload(self, Connection connection, Frame* frame, Buffer** body) noexcept nogil:
        cdef Commit header
        cdef int64_t committed = -1
        cdef Request* request
        cdef bint opened = frame.op == <uint16_t>Op.COMMIT
        cdef Code code = decode_payload(body[0].bytes(), body[0].size, &header)
        if code != Code.OK:
            refuse_bytes(connection, frame, code, body[0])
            return
        if header.kind == SUBMIT and self.steps.held.empty():
            self.stopwatch.start(self.steps.clock)
        if opened:
            self.resume_seat(connection, frame, &header)
            code = self.steps.commit(&header, sender_of(connection, frame), body, &committed)
        else:
            code = self.steps.exchange(&header, body, &committed)

        if code == Code.WAIT:
            request = connection.hold(frame, NULL, 0)
            if request:
                request.header = header
                self.park(connection, request)
        elif code != Code.OK:
            self.refuse(connection, frame, code, &header)
        elif not opened or header.kind != SUBMIT or header.chunk + 1 == header.chunks:
            connection.answer(frame[0], committed)
        self.review_parked()

    cdef void take_pull(self, Connection connection, Frame* frame, Buffer** body) noexcept nogil:
        cdef Commit header
        cdef Code code
        cdef size_t prefix = 0
        if frame.op == <uint16_t>Op.PULL_SESSION:
            code = decode_header(body[0].bytes(), body[0].size, &header)
            if code != Code.OK:
                refuse_bytes(connection, frame, code, body[0])
                return
            prefix = COMMIT_BYTES
        cdef size_t key_bytes = body[0].size - prefix
        if key_bytes % KEY_BYTES:
            with gil:
                connection.refuse(
                    frame[0], Code.BAD_SIZE, f"keys take 8 bytes each, but a pull has {key_bytes}"
                )
            return
        cdef Request* request = self.rows.hold_pull(connection, frame, body, prefix)
        if not request:
            return
        if not prefix:
            self.rows.start_pull(connection, request)
            return
        request.header = header
        self.resume_seat(connection, frame, &header)
        self.park(connection, request)
        self.review(connection, request)
        self.review_parked()

    cdef void resume_seat(self, Connection connection, Frame* frame, Commit* header) noexcept nogil:
        if self.steps.resume_seat(header, sender_of(connection, frame)):
            with gil:
                connection.seats[self, header.rank] = frame.ticket

    cdef void park(self, Connection connection, Request* request) noexcept nogil:
        self.parked.append(&request.by_table)
        connection.parked.append(&request.by_connection)

    cdef void review(self, Connection connection, Request* request) noexcept nogil:
        cdef Sender sender = sender_of(connection, &request.frame)
        cdef bint is_pull = request.frame.op == <uint16_t>Op.PULL_SESSION
        cdef int64_t committed = -1
        cdef Code code
        if is_pull:
            code = self.steps.poll_pull(&request.header, sender)
        else:
            code = self.steps.poll(&request.header, sender, &committed)
        if code == Code.WAIT:
            return
        if code != Code.OK:
            self.refuse(connection, &request.frame, code, &request.header)
        elif is_pull:
            self.rows.start_pull(connection, request)
            return
        else:
            connection.answer(request.frame, committed)
        connection.release(request)

    cdef void review_parked(self) noexcept nogil:
        cdef Node* node = self.parked.next
        cdef Request* request
        self.stopwatch.look(self.steps.clock, not self.steps.held.empty())
        if self.settled_changes == self.steps.changes:
            return
        self.settled_changes = self.steps.changes
        while node.owner:
            request = <Request*>node.owner
            node = node.next
            self.review(<Connection>request.connection, request)
        if self.watched:
            self.call_watchers()

    cdef void call_watchers(self) noexcept with gil:
        watchers, self.watchers, self.watched = self.watchers, {}, False
        for callback in watchers:
            callback()

    cdef void refuse(
        self, Connection connection, Frame* frame, Code code, Commit* header
    ) noexcept nogil:
        with gil:
            connection.refuse(frame[0], code, self.steps.explain(code, header))


cdef inline Sender sender_of(Connection connection, const Frame* frame) noexcept nogil:
    return Sender(frame.ticket, connection.number, frame.status)


cdef void refuse_bytes(Connection connection, Frame* frame, Code code, Buffer* body) noexcept nogil:
    with gil:
        connection.refuse(frame[0], code, explain_payload(body.bytes(), body.size))
