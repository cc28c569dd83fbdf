"""One table on the data path: payloads go to its steps, and replies wait here for other ranks."""

from libc.stdint cimport int64_t, uint16_t, uint64_t

cimport stepwire.coordinator.native as coordinator
from csrc.base cimport Buffer, Node
from stepwire.coordinator._steps cimport Steps
from stepwire.coordinator.native cimport Chunk, Member, Members, Sender, Sink
from stepwire.server.shard._journal cimport Journal
from stepwire.server.shard._stopwatch cimport Stopwatch, Timing
from stepwire.server.net._connection cimport ClientConnection, PendingRequest
from stepwire.server.shard._pulls cimport ServedRows, keep_pull, start_pull
from stepwire.server.shard._step_writer cimport apply_step
from stepwire.wire._codes cimport Code, Op
from stepwire.wire.native cimport (
    HEADER_BYTES, KEY_BYTES, SUBMIT, Directory, ErrorText, Frame, WireHeader, decode_directory,
    decode_header, decode_payload,
)

from functools import partial

from stepwire.coordinator._events import RepairState
from stepwire.coordinator._opens import Opens
from stepwire.log._notes import Happened
from stepwire.store._native import NativeStore


def _record_event(journal, table_id, event):
    journal.record(Happened(table_id, event))


cdef class ServedTable:
    """For the loop's thread. Code that changes `steps` then calls send_ready_replies().

    The requests of a session all go to its lead, whatever other tables it is on.
    """

    def __init__(self, uint64_t id, str name, settings, str group, store, workspace, bint is_alone):
        """A table that `is_alone` has no other shard, and so never has to undo a step."""
        self.id = id
        self.settings = settings
        self.group = group
        self.store = store
        self.rows = ServedRows(store, settings.dim)
        self.steps = Steps(name, settings.dim, workspace)
        self.steps.set_clock(store.first_clock + store.first_skipped, store.first_skipped)
        cdef Member* own = &self.steps.core.own
        own.id, own.store, own.owner = id, <void*>self.rows, <void*>self
        own.can_skip = isinstance(store, NativeStore)
        own.can_undo = own.can_skip and not is_alone
        self.record_in(Journal())
        self.opens = Opens(self.steps)
        self.stopwatch = Stopwatch()
        self.watchers = {}  # It is used as a set that keeps its order.
        self.parked.init(NULL)

    @property
    def lead(self):
        """The table that keeps this one's live session, or this one if there is none."""
        cdef coordinator.Steps* lead = self.steps.core.own.lead
        return <ServedTable>lead.own.owner if lead else self

    @property
    def is_waiting(self):
        """Whether a step has begun, or a reply waits for other ranks."""
        return not (self.steps.core.chunks.empty() and self.parked.alone())

    def record_in(self, Journal journal not None):
        """From now on, the table's steps and the changes of its session go to this journal."""
        self.journal = journal
        self.steps.core.sink = Sink(apply_step, <void*>journal)
        self.steps.on_event = partial(_record_event, journal, self.id) if journal.keeps else None

    def drop(self):
        """Leaves no request that reads its store, or waits for it. It may have no session."""
        self.finish_pulls()
        self.dropped = True
        self.call_watchers()

    def replace(self, settings, str group, store):
        """Ends the session, and serves another store of the same dim from that store's clock."""
        self.finish_pulls()
        cdef ServedTable lead = self.lead
        lead.steps.abort(lead.steps.session or 0, "a checkpoint was loaded into the table")
        lead.stopwatch.cancel()
        self.settings, self.group = settings, group
        self.store = self.rows.store = store
        self.steps.set_clock(store.first_clock + store.first_skipped, store.first_skipped)
        before = self.steps.repair_state
        self.steps.set_repair_state(RepairState(epoch=before.epoch, generation=before.generation))
        lead.send_ready_replies()

    def release_undo(self):
        """Frees the undo record, unless it may be needed or the store is being read."""
        cdef Member* own = &self.steps.core.own
        if own.can_undo and not own.undo_session and not own.pauses:
            self.store.release_undo()

    def follow_repair(self, bint resend):
        """Has the session that this table leads, if any, go on from where a repair has left it."""
        self.steps.realign(resend)
        if resend:
            self.stopwatch.cancel()

    def send_ready_replies(self):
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

    cdef void take_payload(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil:
        cdef coordinator.Steps* steps = self.steps.core
        cdef WireHeader header
        cdef Directory directory
        cdef Chunk chunk = Chunk(body[0], NULL, connection.link.stream.area.get())
        cdef int64_t committed = -1
        cdef PendingRequest* request
        cdef bint opened = frame.op != <uint16_t>Op.EXCHANGE
        cdef int status
        if not read_payload(connection, frame, body[0], &header, &directory):
            return
        if frame.op == <uint16_t>Op.STEP:
            chunk.directory = &directory
        if header.kind == SUBMIT and steps.chunks.empty():
            self.stopwatch.start(steps.own.clock)
        if opened:
            self.resume_seat(connection, frame, &header)
            status = coordinator.commit(
                steps, header, sender_of(connection, frame), &chunk, &committed
            )
        else:
            status = coordinator.exchange(steps, header, &chunk, &committed)
        body[0] = chunk.payload

        if status == <int>Code.WAIT:
            request = connection.keep(frame, NULL, 0)
            if request:
                request.header = header
                self.park(connection, request)
        elif status:
            self.refuse(connection, frame, status, &header)
        elif not opened or header.kind != SUBMIT or header.chunk + 1 == header.chunks:
            connection.answer(frame[0], committed, steps.own.epoch)
        self.review_parked()

    cdef void take_pull(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil:
        cdef Directory directory
        cdef PendingRequest* pull = NULL
        if read_pull(connection, frame, body[0], 0, &directory):
            pull = keep_pull(connection, frame, body, &directory)
        if pull:
            self.rows.add_to(pull, &directory, 0)
            start_pull(connection, pull)

    cdef void take_session_pull(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil:
        cdef WireHeader header
        cdef Directory directory
        cdef ErrorText text
        cdef PendingRequest* pull = NULL
        cdef int status = decode_header(body[0].bytes(), body[0].size, &header, &text)
        if status:
            connection.refuse_with(frame[0], status, text.message)
        elif read_pull(connection, frame, body[0], HEADER_BYTES, &directory):
            pull = keep_pull(connection, frame, body, &directory)
        if not pull:
            return
        pull.header = header
        self.resume_seat(connection, frame, &header)
        if self.list_sections(pull, &directory):
            self.park(connection, pull)
            self.review(connection, pull)
        else:
            status = coordinator.poll_pull(self.steps.core[0], header, sender_of(connection, frame))
            if status in (<int>Code.OK, <int>Code.WAIT):
                status = <int>Code.BAD_SIZE
            self.refuse(connection, frame, status, &header)
            connection.release(pull)
        self.review_parked()

    cdef bint list_sections(self, PendingRequest* pull, const Directory* directory) noexcept nogil:
        """False if one is for no table of the live session, or has no room for its rows."""
        cdef Members members = self.steps.core.members()
        cdef size_t n, position
        if not directory.sections:
            return self.rows.add_to(pull, directory, 0)
        for n in range(directory.count):
            position = directory.sections[n].table
            if position >= members.size():
                return False
            if not (<ServedRows>members[position].store).add_to(pull, directory, n):
                return False
        return True

    cdef void resume_seat(
        self, ClientConnection connection, Frame* frame, WireHeader* header
    ) noexcept nogil:
        if coordinator.resume_seat(self.steps.core, header[0], sender_of(connection, frame)):
            with gil:
                connection.seats[self, header.rank] = frame.tag

    cdef void park(self, ClientConnection connection, PendingRequest* request) noexcept nogil:
        self.parked.append(&request.by_session)
        connection.parked.append(&request.by_connection)

    cdef void review(self, ClientConnection connection, PendingRequest* request) noexcept nogil:
        cdef Sender sender = sender_of(connection, &request.frame)
        cdef bint is_pull = request.section != NULL
        cdef int64_t committed = -1
        cdef int status
        if is_pull:
            status = coordinator.poll_pull(self.steps.core[0], request.header, sender)
        else:
            status = coordinator.poll_commit(self.steps.core[0], request.header, sender, &committed)
        if status == <int>Code.WAIT:
            return
        if status:
            self.refuse(connection, &request.frame, status, &request.header)
        elif is_pull:
            start_pull(connection, request)
            return
        else:
            connection.answer(request.frame, committed, self.steps.core.own.epoch)
        connection.release(request)

    cdef void review_parked(self) noexcept nogil:
        cdef Node* node = self.parked.next
        cdef PendingRequest* request
        cdef Members members = self.steps.core.members()
        cdef Timing timing
        cdef size_t n
        cdef bint holds_chunks = not self.steps.core.chunks.empty()
        if self.stopwatch.look(self.steps.core.own.clock, holds_chunks, &timing):
            for n in range(1, members.size()):
                (<ServedTable>members[n].owner).stopwatch.add(&timing)
        if self.has_led and not members.size():
            self.tidy_after_session()
        self.has_led = members.size() > (0 if self.steps.core.own.can_undo else 1)
        if self.reviewed_changes == self.steps.core.changes():
            return
        self.reviewed_changes = self.steps.core.changes()
        while node.owner:
            request = <PendingRequest*>node.owner
            node = node.next
            self.review(<ClientConnection>request.connection, request)
        if self.watched:
            self.call_watchers()

    cdef void tidy_after_session(self) noexcept with gil:
        cdef Steps steps
        for steps in (self.steps, *self.steps.others):
            (<ServedTable>steps.core.own.owner).release_undo()
        self.steps.forget_others()

    cdef void call_watchers(self) noexcept with gil:
        watchers, self.watchers, self.watched = self.watchers, {}, False
        for callback in watchers:
            callback()

    cdef void refuse(
        self, ClientConnection connection, Frame* frame, int status, WireHeader* header
    ) noexcept nogil:
        with gil:
            connection.refuse(frame[0], <Code>status, self.steps.explain(status, header[0]))


cdef inline Sender sender_of(ClientConnection connection, const Frame* frame) noexcept nogil:
    return Sender(frame.tag, connection.number, frame.status)


cdef bint read_payload(
    ClientConnection connection, const Frame* frame, Buffer* body, WireHeader* header,
    Directory* directory,
) noexcept nogil:
    """False if it has been refused. Only a step of frames version 2 has a directory."""
    cdef ErrorText text
    cdef int status
    if frame.op != <uint16_t>Op.STEP:
        status = decode_payload(body.bytes(), body.size, header, &text)
    else:
        status = decode_header(body.bytes(), body.size, header, &text)
        if not status:
            status = decode_directory(
                body.bytes() + HEADER_BYTES, body.size - HEADER_BYTES, directory, &text
            )
    if status:
        connection.refuse_with(frame[0], status, text.message)
    return not status


cdef bint read_pull(
    ClientConnection connection, const Frame* frame, Buffer* body, size_t prefix, Directory* directory
) noexcept nogil:
    """False if it has been refused. A pull of version 1 gets a directory with no `sections`."""
    cdef ErrorText text
    cdef char* start = body.bytes() + prefix
    cdef size_t size = body.size - prefix
    cdef int status = 0
    if <Op>frame.op in (Op.PULL_TABLES, Op.PULL_SESSION_TABLES):
        status = decode_directory(start, size, directory, &text)
    else:
        directory[0] = Directory(
            NULL, 1, size // KEY_BYTES, <uint64_t*>start, size % KEY_BYTES, NULL
        )
    if status:
        connection.refuse_with(frame[0], status, text.message)
    elif directory.bytes_after_keys:
        status = <int>Code.BAD_SIZE
        size = directory.rows * KEY_BYTES + directory.bytes_after_keys
        with gil:
            connection.refuse(
                frame[0], Code.BAD_SIZE, f"keys take 8 bytes each, but a pull has {size}"
            )
    return not status
