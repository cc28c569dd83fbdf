"""Gives a connection its turn: hands each frame to its operation, and writes the pulls' rows."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from csrc.base cimport Buffer
from stepwire.server.net._connection cimport ClientConnection, PendingRequest
from stepwire.server.net._scratch cimport Scratch
from stepwire.wire._codes cimport Code, Op
from stepwire.wire.native cimport Frame

from stepwire.server.net._request import Request, refuse_unknown

cdef enum:
    # A turn ends after this much, so that one client's long stream does not starve the others.
    TURN_BYTES = 512 << 10
    TURN_FRAMES = 64
    # From here on it pays to read a body straight into the bytes that Python gets.
    LONG_BODY_BYTES = 1 << 20


cdef class Operation:
    """What one op does with its frames. A read-only connection has only those that `only_reads`."""

    cdef void take(self, ClientConnection connection, Frame* frame, Buffer** body) noexcept nogil:
        """An operation that keeps the body sets it to NULL."""


cdef class ControlOperation(Operation):
    """An operation off the data path. `answer(request)` runs as Python, and returns the reply."""

    cdef object answer

    def __init__(self, answer, bint only_reads):
        self.answer, self.only_reads, self.takes_bytes = answer, only_reads, True

    cdef void take(self, ClientConnection connection, Frame* frame, Buffer** body) noexcept nogil:
        self.call(connection, frame, body[0])

    cdef void call(self, ClientConnection connection, Frame* frame, Buffer* body) noexcept with gil:
        data = body.bytes()[:body.size] if body else connection.long_body
        connection.long_body = None
        request = Request(connection, frame.op, frame.request, frame.table, frame.tag, data)
        request.respond(self.answer, request)


cdef class Dispatcher:
    def __cinit__(self, dict operations not None, Scratch scratch not None, size_t frame_bytes_max):
        self.operations, self.unknown = operations, ControlOperation(refuse_unknown, True)
        self.scratch, self.frame_bytes_max = scratch, frame_bytes_max
        cdef Operation operation
        for op in range(OPS_MAX):
            operation = operations.get(op, self.unknown)
            self.by_op[op] = <PyObject*>operation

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
                request.send_piece(request)
                busy = True
            connection.link.flush()

    cdef bint receive(self, ClientConnection connection) noexcept nogil:
        """True if a whole frame has been dealt with."""
        cdef Frame* frame = &connection.link.frame
        if not connection.link.receive_header():
            return False
        cdef PyObject* operation = <PyObject*>self.unknown
        if frame.op < OPS_MAX:
            operation = self.by_op[frame.op]
        if not connection.destination:
            if frame.length <= self.frame_bytes_max:
                make_room(connection, frame, <Operation>operation)
                if not connection.destination:
                    self.scratch.give_back_all()
                    make_room(connection, frame, <Operation>operation)
            if not connection.destination:
                self.refuse_frame(connection, frame)
                return False
        if not connection.link.receive_body(connection.destination):
            return False
        connection.destination = NULL
        dispatch(connection, frame, <Operation>operation)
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


cdef void dispatch(ClientConnection connection, Frame* frame, Operation operation) noexcept nogil:
    if <Op>frame.op == Op.STEP and frame.request and frame.request == connection.refused_step:
        return
    if connection.read_only is None or operation.only_reads:
        operation.take(connection, frame, &connection.incoming)
        return
    with gil:
        connection.long_body = None
        connection.refuse(frame[0], Code.READ_ONLY, connection.read_only)


cdef void make_room(ClientConnection connection, Frame* frame, Operation operation) noexcept nogil:
    """Sets the connection's destination, unless memory is short."""
    if operation.takes_bytes and frame.length >= LONG_BODY_BYTES:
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
