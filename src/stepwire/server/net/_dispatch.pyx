"""Gives a connection its turn: reads its frames, hands each to its table, and writes its rows."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject
from libc.stdint cimport uint16_t, uint64_t

from csrc.base cimport Buffer
from stepwire.server.net._connection cimport ClientConnection, PendingRequest
from stepwire.server.shard._pulls cimport keep_pull, send_piece, start_pull
from stepwire.server.shard._scratch cimport Scratch
from stepwire.server.shard._served_table cimport ServedTable, read_pull
from stepwire.wire.native cimport Directory, Frame
from stepwire.wire._codes cimport Code, Op

# Only the loop's thread changes the list of tables, so it can read it without the GIL.
cdef extern from "Python.h" nogil:
    PyObject* Py_None  # In the place of a table that was dropped.
    Py_ssize_t PyList_GET_SIZE(PyObject* items)
    PyObject* PyList_GET_ITEM(PyObject* items, Py_ssize_t position)

cdef enum:
    # A table's id is random above these bits, so one from an earlier server finds nothing.
    POSITION_BITS = 20
    # A turn ends after this much, so that one client's long stream does not starve the others.
    TURN_BYTES = 512 << 10
    TURN_FRAMES = 64
    # From here on it pays to read a body straight into the bytes that Python gets.
    LONG_BODY_BYTES = 1 << 20

TABLE_POSITION_BITS = POSITION_BITS


cdef class Dispatcher:
    """`control(connection, op, request, table, tag, body)` takes what is off the data path.

    `gone` is the message for a request whose table is not there.
    """

    def __cinit__(
        self, list tables not None, control, Scratch scratch not None, size_t frame_bytes_max,
        str gone,
    ):
        self.scratch = scratch
        self.tables = tables
        self.control = control
        self.gone = gone
        self.frame_bytes_max = frame_bytes_max

    cdef void serve(self, ClientConnection connection) noexcept nogil:
        cdef uint64_t end = connection.link.moved_bytes + TURN_BYTES
        cdef PendingRequest* request
        cdef int frames = 0
        cdef bint busy = True
        while busy and connection.link.moved_bytes < end and frames < TURN_FRAMES:
            frames += 1
            busy = not connection.link.failure and self.receive(connection)
            if not connection.streaming.alone() and connection.link.flush():
                request = <PendingRequest*>connection.streaming.first()
                send_piece(connection, request)
                busy = True
            connection.link.flush()

    cdef bint receive(self, ClientConnection connection) noexcept nogil:
        """True if a whole frame has been dealt with."""
        cdef Frame* frame = &connection.link.frame
        if not connection.link.receive_header():
            return False
        if not connection.destination:
            if frame.length <= self.frame_bytes_max:
                make_room(connection, frame)
                if not connection.destination:
                    self.scratch.give_back_all()
                    make_room(connection, frame)
            if not connection.destination:
                self.refuse_frame(connection, frame)
                return False
        if not connection.link.receive_body(connection.destination):
            return False
        connection.destination = NULL
        self.dispatch(connection, frame, &connection.incoming)
        connection.workspace.shared.pool.give(connection.incoming)
        connection.incoming = NULL
        return True

    cdef void refuse_frame(self, ClientConnection connection, Frame* frame) noexcept with gil:
        cdef Code code = Code.OUT_OF_MEMORY
        cause = "it has run out of memory; send less at a time"
        if frame.length > self.frame_bytes_max:
            code, cause = Code.LIMIT_EXCEEDED, f"its limit frame_bytes is {self.frame_bytes_max:,}"
        fault = f"the server has no room for a frame of {frame.length:,} bytes: {cause}"
        connection.refuse(frame[0], code, fault)
        connection.break_off(fault)

    cdef void dispatch(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil:
        cdef Op op = <Op>frame.op
        cdef PyObject* table = self.find_table(frame.table)
        if op in (Op.COMMIT, Op.STEP) and frame.request:
            if frame.request == connection.refused_commit:
                return
        if connection.read_only is not None and not only_reads(op):
            with gil:
                connection.refuse(frame[0], Code.READ_ONLY, connection.read_only)
        elif table and op in (Op.STEP, Op.COMMIT, Op.EXCHANGE):
            (<ServedTable>table).take_payload(connection, frame, body)
        elif table and op in (Op.PULL_SESSION_TABLES, Op.PULL_SESSION):
            (<ServedTable>table).take_session_pull(connection, frame, body)
        elif table and op in (Op.PULL, Op.PULL_INITIAL):
            (<ServedTable>table).take_pull(connection, frame, body)
        elif op == Op.PULL_TABLES:
            self.take_pull(connection, frame, body)
        elif table or (frame.table == 0 and is_control(frame)):
            self.call_control(connection, frame, table, body[0])
        else:
            with gil:
                connection.refuse(frame[0], Code.STATE_LOST, self.gone)

    cdef void take_pull(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil:
        """Takes a pull of several tables that is no session's."""
        cdef Directory directory
        cdef PendingRequest* pull = NULL
        cdef PyObject* table
        cdef size_t n
        if read_pull(connection, frame, body[0], 0, &directory):
            pull = keep_pull(connection, frame, body, &directory)
        if not pull:
            return
        for n in range(directory.count):
            table = self.find_table(directory.sections[n].table)
            if table and (<ServedTable>table).rows.add_to(pull, &directory, n):
                continue
            connection.release(pull)
            with gil:
                if table:
                    connection.refuse(frame[0], Code.BAD_SIZE, "a place is outside the area")
                else:
                    connection.refuse(frame[0], Code.STATE_LOST, self.gone)
            return
        start_pull(connection, pull)

    cdef PyObject* find_table(self, uint64_t id) noexcept nogil:
        cdef Py_ssize_t position = id & ((1 << POSITION_BITS) - 1)
        if position >= PyList_GET_SIZE(<PyObject*>self.tables):
            return NULL
        cdef PyObject* table = PyList_GET_ITEM(<PyObject*>self.tables, position)
        return table if table != Py_None and (<ServedTable>table).id == id else NULL

    cdef void call_control(
        self, ClientConnection connection, Frame* frame, PyObject* table, Buffer* body
    ) noexcept nogil:
        with gil:
            self.control(
                connection,
                frame.op,
                frame.request,
                <object>table if table else None,
                frame.tag,
                body.bytes()[:body.size] if body else connection.long_body,
            )
            connection.long_body = None


cdef inline bint only_reads(Op op) noexcept nogil:
    """TABLE can also create one, which its own code refuses."""
    return op in (
        Op.PULL, Op.PULL_INITIAL, Op.PULL_TABLES, Op.TABLE, Op.STATUS, Op.STATS, Op.DIGEST, Op.SCAN,
        Op.SHARE_AREA, Op.SAVE, Op.REWIND, Op.COMPARE, Op.GET_PART, Op.NEXT_PART,
        Op.DIGEST_SNAPSHOT, Op.FOLLOW, Op.PROGRESS, Op.END,
    )


cdef inline bint is_control(const Frame* frame) noexcept nogil:
    if <Op>frame.op in (Op.STEP, Op.PULL_TABLES, Op.PULL_SESSION_TABLES):
        return False
    return frame.op >= <uint16_t>Op.TABLE


cdef void make_room(ClientConnection connection, const Frame* frame) noexcept nogil:
    """Sets the connection's destination, unless memory is short."""
    if is_control(frame) and frame.length >= LONG_BODY_BYTES:
        make_long_body(connection, frame.length)
        return
    connection.incoming = connection.workspace.shared.pool.take(frame.length)
    if connection.incoming:
        connection.destination = connection.incoming.bytes()


cdef void make_long_body(ClientConnection connection, size_t length) noexcept with gil:
    try:
        connection.long_body = PyBytes_FromStringAndSize(NULL, length)
    except MemoryError:
        return
    connection.destination = PyBytes_AS_STRING(connection.long_body)
