"""A session on the data path: payloads go to its steps, and replies are parked for other ranks."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint16_t

cimport stepwire.coordinator.native as coordinator
from csrc.base cimport Buffer, Node
from stepwire.coordinator.native cimport Chunk, Members, Sender
from stepwire.server.net._connection cimport ClientConnection, PendingRequest
from stepwire.server.shard._pulls cimport add_section, start_pull
from stepwire.server.shard._served_table cimport ServedTable
from stepwire.server.shard._stopwatch cimport Timing
from stepwire.wire._codes cimport Code, Op
from stepwire.wire.native cimport SUBMIT, Directory, Frame, WireHeader

# Only the loop's thread changes a table's waiting opens, so it can count them without the GIL.
cdef extern from "Python.h" nogil:
    Py_ssize_t PyDict_GET_SIZE(PyObject* items)


cdef void take_payload(
    ServedTable lead, ClientConnection connection, Frame* frame, WireHeader* header,
    const Directory* directory, Buffer** body,
) noexcept nogil:
    """Only an opened session's submit has a directory."""
    cdef coordinator.Steps* steps = lead.steps.core
    cdef Chunk chunk = Chunk(body[0], directory, connection.link.stream.area.get())
    cdef int64_t committed = -1
    cdef PendingRequest* request
    cdef int status
    if header.kind == SUBMIT and steps.chunks.empty():
        lead.stopwatch.start(steps.own.clock)
    if frame.op == <uint16_t>Op.EXCHANGE:
        status = coordinator.exchange(steps, header[0], &chunk, &committed)
    else:
        resume_seat(lead, connection, frame, header)
        status = coordinator.commit(
            steps, header[0], sender_of(connection, frame), &chunk, &committed
        )
    body[0] = chunk.payload

    if status == <int>Code.WAIT:
        request = connection.keep(frame, NULL, 0)
        if request:
            request.header = header[0]
            park(lead, connection, request)
    elif status:
        refuse(lead, connection, frame, status, header)
    elif not directory or header.chunk + 1 == header.chunks:
        connection.answer(frame[0], committed, steps.own.repair.epoch)
    send_ready_replies(lead)


cdef void take_session_pull(
    ServedTable lead, ClientConnection connection, PendingRequest* pull, const Directory* directory
) noexcept nogil:
    cdef Sender sender = sender_of(connection, &pull.frame)
    cdef int status
    resume_seat(lead, connection, &pull.frame, &pull.header)
    if add_sections(pull, lead.steps.core, directory):
        park(lead, connection, pull)
        review(lead, connection, pull)
    else:
        status = coordinator.poll_pull(lead.steps.core[0], pull.header, sender)
        if status in (<int>Code.OK, <int>Code.WAIT):
            status = <int>Code.BAD_SIZE
        refuse(lead, connection, &pull.frame, status, &pull.header)
        connection.release(pull)
    send_ready_replies(lead)


cpdef void send_ready_replies(ServedTable lead) noexcept nogil:
    """Answers the parked requests that need wait no longer."""
    cdef coordinator.Steps* steps = lead.steps.core
    cdef Node* node = lead.parked.next
    cdef PendingRequest* request
    cdef Timing timing
    cdef size_t n
    if lead.stopwatch.look(steps.own.clock, not steps.chunks.empty(), &timing):
        for n in range(1, steps.members().size()):
            (<ServedTable>steps.members()[n].served_table).stopwatch.add(&timing)
    if lead.reviewed_changes == steps.changes():
        return
    lead.reviewed_changes = steps.changes()
    while node.owner:
        request = <PendingRequest*>node.owner
        node = node.next
        review(lead, <ClientConnection>request.connection, request)
    if PyDict_GET_SIZE(<PyObject*>lead.waiting_opens):
        wake_waiting_opens(lead)


cpdef void wake_waiting_opens(ServedTable table) noexcept with gil:
    wakes, table.waiting_opens = table.waiting_opens, {}
    for wake in wakes:
        wake()


cdef bint add_sections(
    PendingRequest* pull, coordinator.Steps* steps, const Directory* directory
) noexcept nogil:
    """False if a section is for no table of the live session, or has no room for its rows."""
    cdef Members members = steps.members()
    cdef size_t n, position
    for n in range(directory.count):
        position = directory.sections[n].table
        if position >= members.size():
            return False
        if not add_section(
            pull, <ServedTable>members[position].served_table, directory, n,
            steps.session.narrows(members[position][0]),
        ):
            return False
    return True


cdef void resume_seat(
    ServedTable lead, ClientConnection connection, Frame* frame, WireHeader* header
) noexcept nogil:
    if coordinator.resume_seat(lead.steps.core, header[0], sender_of(connection, frame)):
        with gil:
            connection.seats[lead.id, header.rank] = frame.tag


cdef void park(
    ServedTable lead, ClientConnection connection, PendingRequest* request
) noexcept nogil:
    lead.parked.append(&request.by_session)
    connection.parked.append(&request.by_connection)


cdef void review(
    ServedTable lead, ClientConnection connection, PendingRequest* request
) noexcept nogil:
    cdef coordinator.Steps* steps = lead.steps.core
    cdef Sender sender = sender_of(connection, &request.frame)
    cdef bint is_pull = request.section != NULL
    cdef int64_t committed = -1
    cdef int status
    if is_pull:
        status = coordinator.poll_pull(steps[0], request.header, sender)
    else:
        status = coordinator.poll_commit(steps[0], request.header, sender, &committed)
    if status == <int>Code.WAIT:
        return
    if status:
        refuse(lead, connection, &request.frame, status, &request.header)
    elif is_pull:
        start_pull(connection, request)
        return
    else:
        connection.answer(request.frame, committed, steps.own.repair.epoch)
    connection.release(request)


cdef void refuse(
    ServedTable lead, ClientConnection connection, Frame* frame, int status, WireHeader* header
) noexcept with gil:
    connection.refuse(frame[0], <Code>status, lead.steps.explain(status, header[0]))


cdef inline Sender sender_of(ClientConnection connection, const Frame* frame) noexcept nogil:
    return Sender(frame.tag, connection.number, frame.status)
