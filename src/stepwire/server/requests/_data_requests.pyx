"""The operations of the data path, which take the GIL only to refuse a request."""

from cpython.object cimport PyObject
from libc.stdint cimport uint16_t, uint64_t

from csrc.base cimport Buffer
from stepwire.server.net._connection cimport Base, ClientConnection, PendingRequest
from stepwire.server.net._dispatch cimport Operation
from stepwire.server.shard._pulls cimport add_section, keep_pull, start_pull
from stepwire.server.shard._served_table cimport ServedTable, TablesById
from stepwire.server.shard._session_path cimport take_payload, take_session_pull
from stepwire.wire._codes cimport Code, Op
from stepwire.wire.native cimport (
    HEADER_BYTES, KEY_BYTES, NAMES_BASE, SUBMIT, Directory, ErrorText, Frame, WireHeader,
    decode_directory, decode_header, decode_payload,
)

from stepwire.server.shard._table_changes import DOUBTED


def data_operations(catalog):
    return {
        Op.EXCHANGE: Payloads(catalog, False),
        Op.STEP: Payloads(catalog, False),
        Op.PULL: Pulls(catalog, True),
        Op.PULL_SESSION: SessionPulls(catalog, False),
    }


cdef class DataOperation(Operation):
    cdef TablesById tables
    cdef str why_gone

    def __init__(self, catalog, bint only_reads):
        self.tables, self.why_gone, self.only_reads = catalog.by_id, catalog.why_gone(), only_reads

    cdef PyObject* find(
        self, ClientConnection connection, Frame* frame, uint64_t id
    ) noexcept nogil:
        """The `ServedTable` with this id, or NULL once the request has been refused."""
        cdef PyObject* table = self.tables.find(id)
        if not table:
            self.refuse_as_gone(connection, frame)
        return table

    cdef void refuse_as_gone(self, ClientConnection connection, Frame* frame) noexcept with gil:
        connection.refuse(frame[0], Code.STATE_LOST, self.why_gone)


cdef class Payloads(DataOperation):
    cdef void take(self, ClientConnection connection, Frame* frame, Buffer** body) noexcept nogil:
        cdef PyObject* lead = self.find(connection, frame, frame.table)
        cdef const char* data = body[0].bytes()
        cdef size_t size = body[0].size
        cdef WireHeader header
        cdef Directory directory
        cdef Directory* sections = NULL
        cdef ErrorText text
        if not lead:
            return
        if (<ServedTable>lead).is_doubted and frame.op == <uint16_t>Op.EXCHANGE:  # It has no open.
            refuse_as_doubted(connection, frame)
            return
        cdef int status = decode_header(data, size, &header, &text)
        if not status and frame.op == <uint16_t>Op.STEP and header.kind == SUBMIT:
            sections = &directory
            status = decode_directory(data + HEADER_BYTES, size - HEADER_BYTES, sections, &text)
        elif not status:
            status = decode_payload(data, size, &header, &text)
        if status:
            connection.refuse_with(frame[0], status, text.message)
        else:
            take_payload(<ServedTable>lead, connection, frame, &header, sections, body)


cdef class Pulls(DataOperation):
    cdef void take(self, ClientConnection connection, Frame* frame, Buffer** body) noexcept nogil:
        cdef Directory directory
        cdef PendingRequest* pull = read_pull(connection, frame, body, 0, &directory)
        cdef PyObject* table
        cdef size_t n
        cdef uint64_t marks = 0
        if not pull:
            return
        for n in range(directory.count):
            table = self.find(connection, frame, directory.sections[n].table)
            if table and add_section(pull, <ServedTable>table, &directory, n, False):
                marks += (<ServedTable>table).mark
                continue
            if table:
                connection.refuse_with(frame[0], <int>Code.BAD_SIZE, b"a place is outside the area")
            connection.release(pull)
            return
        if frame.tag in (0, marks):
            start_pull(connection, pull)
            return
        connection.refuse_with(
            frame[0], <int>Code.SEND_AGAIN, b"a table has been loaded or altered; look it up again"
        )
        connection.release(pull)


cdef class SessionPulls(DataOperation):
    cdef void take(self, ClientConnection connection, Frame* frame, Buffer** body) noexcept nogil:
        cdef PyObject* lead = self.find(connection, frame, frame.table)
        cdef WireHeader header
        cdef Directory directory
        cdef ErrorText text
        if not lead:
            return
        cdef int status = decode_header(body[0].bytes(), body[0].size, &header, &text)
        if status:
            connection.refuse_with(frame[0], status, text.message)
            return
        cdef Base base = Base(0, NULL, NULL, 0)
        if frame.status == NAMES_BASE:
            if body[0].size == HEADER_BYTES + sizeof(uint64_t):
                base = connection.take_base((<uint64_t*>(body[0].bytes() + HEADER_BYTES))[0])
            if not base.body:
                connection.refuse_with(
                    frame[0], <int>Code.SEND_AGAIN, b"the server has no such base; send the keys"
                )
                return
            connection.workspace.shared.pool.give(body[0])
            body[0] = base.body
        cdef PendingRequest* pull = read_pull(connection, frame, body, HEADER_BYTES, &directory)
        if not pull:
            connection.workspace.shared.pool.give(base.rows)
            return
        pull.header, pull.base = header, base.rows
        take_session_pull(<ServedTable>lead, connection, pull, &directory)


cdef PendingRequest* read_pull(
    ClientConnection connection, const Frame* frame, Buffer** body, size_t at, Directory* directory
) noexcept nogil:
    """Keeps the pull whose directory starts `at` this byte. NULL if it has been refused instead."""
    cdef ErrorText text
    cdef int status = decode_directory(body[0].bytes() + at, body[0].size - at, directory, &text)
    if status:
        connection.refuse_with(frame[0], status, text.message)
    elif directory.bytes_after_keys:
        refuse_extra_bytes(connection, frame, directory)
    else:
        return keep_pull(connection, frame, body, directory)
    return NULL


cdef void refuse_as_doubted(ClientConnection connection, const Frame* frame) noexcept with gil:
    connection.refuse(frame[0], Code.STATE_LOST, f"the table cannot be trained: {DOUBTED}")


cdef void refuse_extra_bytes(
    ClientConnection connection, const Frame* frame, const Directory* directory
) noexcept with gil:
    size = directory.rows * KEY_BYTES + directory.bytes_after_keys
    cause = f"keys take 8 bytes each, but a pull of {directory.rows:,} has {size:,}"
    connection.refuse(frame[0], Code.BAD_SIZE, cause)
