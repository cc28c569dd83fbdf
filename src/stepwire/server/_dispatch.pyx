"""Gives a connection its turn: reads its frames, hands each to its table, and writes its rows."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject
from libc.stdint cimport uint16_t, uint64_t

from csrc.base cimport Buffer
from stepwire.server._connection cimport Connection, Request
from stepwire.server._rows cimport ServedRows
from stepwire.server._table cimport ServedTable
from stepwire.wire._codec cimport Frame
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
    """`control(connection, op, request, table, ticket, body)` takes what is off the data path."""

    def __cinit__(self, list tables not None, control, size_t frame_bytes_max):
        self.tables = tables
        self.control = control
        self.frame_bytes_max = frame_bytes_max

    cdef void serve(self, Connection connection) noexcept nogil:
        cdef uint64_t end = connection.link.moved_bytes + TURN_BYTES
        cdef Request* request
        cdef int frames = 0
        cdef bint busy = True
        while busy and connection.link.moved_bytes < end and frames < TURN_FRAMES:
            frames += 1
            busy = not connection.link.failure and self.receive(connection)
            if not connection.streaming.alone() and connection.link.flush():
                request = <Request*>connection.streaming.first()
                (<ServedRows>request.rows).send_piece(connection, request)
                busy = True
            connection.link.flush()

    cdef bint receive(self, Connection connection) noexcept nogil:
        """True if a whole frame has been dealt with."""
        cdef Frame* frame = &connection.link.frame
        if not connection.link.receive_header():
            return False
        if not connection.destination:
            if frame.length <= self.frame_bytes_max:
                make_room(connection, frame)
            if not connection.destination:
                self.refuse_frame(connection, frame)
                return False
        if not connection.link.receive_body(connection.destination):
            return False
        connection.destination = NULL
        self.dispatch(connection, frame, &connection.incoming)
        connection.workspace.pool.give(connection.incoming)
        connection.incoming = NULL
        return True

    cdef void refuse_frame(self, Connection connection, Frame* frame) noexcept with gil:
        cdef Code code = Code.OUT_OF_MEMORY
        cause = "it has run out of memory; send less at a time"
        if frame.length > self.frame_bytes_max:
            code, cause = Code.LIMIT_EXCEEDED, f"its limit frame_bytes is {self.frame_bytes_max:,}"
        fault = f"the server has no room for a frame of {frame.length:,} bytes: {cause}"
        connection.refuse(frame[0], code, fault)
        connection.break_off(fault)

    cdef void dispatch(self, Connection connection, Frame* frame, Buffer** body) noexcept nogil:
        cdef Op op = <Op>frame.op
        cdef PyObject* table = self.find_table(frame.table)
        if op == Op.COMMIT and frame.request and frame.request == connection.refused_commit:
            return
        if table and op in (Op.COMMIT, Op.EXCHANGE):
            (<ServedTable>table).take_payload(connection, frame, body)
        elif table and op in (Op.PULL_SESSION, Op.PULL, Op.PULL_INITIAL):
            (<ServedTable>table).take_pull(connection, frame, body)
        elif table or (frame.table == 0 and frame.op >= <uint16_t>Op.TABLE):
            self.call_control(connection, frame, table, body[0])
        else:
            with gil:
                connection.refuse(
                    frame[0],
                    Code.STATE_LOST,
                    "the server no longer has this table: it was dropped, or the server has been "
                    "restarted without its rows. Start it on its --data-dir, load a checkpoint, "
                    "or create the table again",
                )

    cdef PyObject* find_table(self, uint64_t id) noexcept nogil:
        cdef Py_ssize_t position = id & ((1 << POSITION_BITS) - 1)
        if position >= PyList_GET_SIZE(<PyObject*>self.tables):
            return NULL
        cdef PyObject* table = PyList_GET_ITEM(<PyObject*>self.tables, position)
        return table if table != Py_None and (<ServedTable>table).id == id else NULL

    cdef void call_control(
        self, Connection connection, Frame* frame, PyObject* table, Buffer* body
    ) noexcept nogil:
        with gil:
            self.control(
                connection,
                frame.op,
                frame.request,
                <object>table if table else None,
                frame.ticket,
                body.bytes()[:body.size] if body else connection.long_body,
            )
            connection.long_body = None


cdef void make_room(Connection connection, const Frame* frame) noexcept nogil:
    """Sets the connection's destination, unless memory is short."""
    if frame.op >= <uint16_t>Op.TABLE and frame.length >= LONG_BODY_BYTES:
        make_long_body(connection, frame.length)
        return
    connection.incoming = connection.workspace.pool.take(frame.length)
    if connection.incoming:
        connection.destination = connection.incoming.bytes()


cdef void make_long_body(Connection connection, size_t length) noexcept with gil:
    try:
        connection.long_body = PyBytes_FromStringAndSize(NULL, length)
    except MemoryError:
        return
    connection.destination = PyBytes_AS_STRING(connection.long_body)
