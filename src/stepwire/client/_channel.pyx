"""The requests to one shard: they go out in order, and go out again on a new connection."""

from libc.errno cimport ENOMEM, EPROTO
from libc.stdint cimport uint64_t
from libc.stdlib cimport realloc
from libc.string cimport memcpy
from posix.uio cimport iovec

from csrc.base cimport Node
from csrc.shard cimport collect_rows, spread_rows
from stepwire.client._call cimport Part, Shape, Stage
from stepwire.wire._codec cimport (
    COMMIT_BYTES, KEY_BYTES, Commit, Frame, encode_header, grads_of, payload_bytes
)

cdef enum:
    # Then the other shards get their turn.
    TURN_BYTES = 1 << 20
    # Room for a reply grows by this much as it arrives, since its length is only the peer's word.
    GROWTH_BYTES = 16 << 20


cdef class Channel:
    """The driver's lock guards it. `usable` is false with no link, and once the link fails."""

    def __cinit__(self):
        self.unsent.init(NULL)
        self.sent.init(NULL)

    cdef void enqueue(self, Part* part) noexcept nogil:
        self.last_request += 1
        part.frame.request = self.last_request
        part.stage = Stage.QUEUED
        self.unsent.append(&part.node)

    cdef void withdraw(self, Part* part) noexcept nogil:
        """Stops using the part's memory. Any more of its reply is discarded."""
        if self.usable and part == self.unsent.first():
            self.link.stop_borrowing()
        if part == self.receiving:
            self.receiving = NULL
        part.node.leave()

    cdef bint is_busy(self) noexcept nogil:
        if not self.usable:
            return False
        return not self.unsent.alone() or not self.sent.alone() or self.link.unsent_bytes()

    cdef bint pump(self) noexcept nogil:
        """Writes and reads what it can without waiting. True if anything happened."""
        cdef uint64_t before = self.link.moved_bytes
        cdef bint received = False
        self.send()
        cdef uint64_t end = self.link.moved_bytes + TURN_BYTES
        while self.is_busy() and self.link.moved_bytes < end and self.receive():
            received = True
        if self.link.failure:
            self.rewind()
            return True
        return received or self.link.moved_bytes != before

    cdef int prepare_sleep(self) noexcept nogil:
        if not self.unsent.alone() and not self.link.unsent_bytes():
            return 0
        return self.link.prepare_sleep()

    cdef void send(self) noexcept nogil:
        cdef uint64_t end = self.link.moved_bytes + TURN_BYTES
        cdef Part* part
        while self.link.flush() and not self.unsent.alone():
            part = <Part*>self.unsent.first()
            if part.frames_sent == (part.header.chunks if part.shape == Shape.SUBMIT else 1):
                part.stage = Stage.SENT
                self.sent.append(&part.node)
            elif self.link.moved_bytes < end:
                self.post_frame(part)
                part.frames_sent += 1
            else:
                return

    cdef void post_frame(self, Part* part) noexcept nogil:
        cdef Commit header = part.header
        cdef iovec keys = iovec(<void*>part.keys, part.rows)
        if part.shape != Shape.SUBMIT:
            keys.iov_len *= KEY_BYTES if part.shape == Shape.PULL else 1
            self.link.post_borrowed(
                part.frame, &header if header.session else NULL, keys, iovec(NULL, 0)
            )
            return

        cdef size_t first = part.frames_sent * part.rows_per_chunk
        cdef size_t rows = min(part.rows_per_chunk, part.rows - first)
        cdef size_t row_bytes = part.dim * sizeof(float)
        header.chunk, header.rows = part.frames_sent, rows
        keys = iovec(<char*>part.keys + first * KEY_BYTES, rows * KEY_BYTES)
        if not part.positions:
            self.link.post_borrowed(
                part.frame, &header, keys, iovec(part.floats + first * row_bytes, rows * row_bytes)
            )
            return
        cdef Frame frame = part.frame
        frame.length = payload_bytes(rows, part.dim)
        cdef char* body = self.link.claim(frame.length)
        if body:
            encode_header(&header, body)
            memcpy(body + COMMIT_BYTES, keys.iov_base, keys.iov_len)
            collect_rows(
                part.floats, part.positions + first, rows, part.dim, <char*>grads_of(body, rows)
            )
            self.link.post(&frame)

    cdef bint receive(self) noexcept nogil:
        """True if a whole frame has been dealt with."""
        cdef char* body = NULL
        if not self.link.in_frame:
            if not self.link.receive_header():
                return False
            self.receiving = self.find(self.link.frame.request)
        cdef size_t room = self.link.frame.length
        if self.receiving:
            body = self.destination(self.receiving, &room)
            if self.link.failure and not body:
                return False
        if not self.link.receive_up_to(body, room):
            return False
        if self.receiving:
            self.take_frame(self.receiving)
            self.receiving = NULL
        return True

    cdef Part* find(self, uint64_t request) noexcept nogil:
        cdef Node* node = self.sent.next
        while node.owner and (<Part*>node.owner).frame.request != request:
            node = node.next
        # A step can be refused before all of it has gone out.
        cdef Part* part = <Part*>(node.owner if node.owner else self.unsent.first())
        return part if part and part.frame.request == request else NULL

    cdef char* destination(self, Part* part, size_t* room) noexcept nogil:
        """Where the body of the frame being read goes. If nowhere, the link has failed."""
        cdef size_t length = self.link.frame.length
        cdef size_t row_bytes = part.dim * sizeof(float)
        cdef char* body = NULL
        if part.shape != Shape.PULL or self.link.frame.status:
            room[0] = min(length, (self.link.body_read // GROWTH_BYTES + 1) * GROWTH_BYTES)
            body = <char*>realloc(part.reply, room[0] + 1)
            if body:
                part.reply = body
        elif length % row_bytes or length // row_bytes > part.rows - part.rows_received:
            self.link.failure = EPROTO
            return NULL
        elif not part.positions:
            return part.floats + part.rows_received * row_bytes
        elif self.scratch.reserve(length):
            body = self.scratch.data()
        if not body:
            self.link.failure = ENOMEM
        return body

    cdef void take_frame(self, Part* part) noexcept nogil:
        cdef size_t rows
        if part.shape == Shape.PULL and not self.link.frame.status:
            rows = self.link.frame.length // (part.dim * sizeof(float))
            if part.positions:
                spread_rows(
                    self.scratch.data(), part.positions + part.rows_received, rows, part.dim,
                    part.floats,
                )
            part.rows_received += rows
            if part.rows_received < part.rows:
                return
        else:
            part.reply_bytes = self.link.frame.length
        self.withdraw(part)
        part.status, part.stage = self.link.frame.status, Stage.ANSWERED

    cdef void rewind(self) noexcept nogil:
        """Makes every unanswered part ready to go out again from its start, in the same order."""
        cdef Part* part
        self.usable = False
        self.receiving = NULL
        while not self.unsent.alone():
            self.sent.append(self.unsent.next)
        while not self.sent.alone():
            part = <Part*>self.sent.first()
            part.stage, part.frames_sent, part.rows_received = Stage.QUEUED, 0, 0
            self.unsent.append(&part.node)
