"""Frames over any stream, written once. Nothing here blocks."""

from libc.errno cimport ENOMEM
from libc.stdint cimport uint16_t, uint64_t
from libc.string cimport memcpy, memmove
from posix.uio cimport iovec

from stepwire.transports._stream cimport Stream
from stepwire.wire._codec cimport (
    COMMIT_BYTES, FRAME_BYTES, Commit, Frame, decode_frame, encode_frame, encode_header
)
from stepwire.wire._codes cimport Code

import os

from stepwire.wire._errors import error


cdef class Link:
    """A stream, the frame being read from it, and the bytes that it has yet to take."""

    def __cinit__(self, Stream stream not None):
        self.stream = stream

    cdef size_t account(self, Py_ssize_t result) noexcept nogil:
        if result < 0:
            self.failure = -result
            return 0
        self.moved_bytes += result
        return result

    cdef bint receive_header(self) noexcept nogil:
        """True once `frame` holds the header of the frame being read."""
        cdef size_t have = self.ahead_end - self.ahead_start
        cdef iovec room
        if self.in_frame:
            return True
        if have < FRAME_BYTES:
            memmove(self.ahead, self.ahead + self.ahead_start, have)
            # Given an array and not an address, Cython copies it through the unset pointer.
            room = iovec(&self.ahead[have], LOOKAHEAD_BYTES - have)
            self.ahead_start = 0
            self.ahead_end = have + self.account(self.stream.read(&room, 1))
            if self.ahead_end < FRAME_BYTES:
                return False
        decode_frame(self.ahead + self.ahead_start, &self.frame)
        self.ahead_start += FRAME_BYTES
        self.in_frame, self.body_read = True, 0
        return True

    cdef bint receive_body(self, char* body) noexcept nogil:
        """Goes on filling `body`, or discards the bytes if it is NULL. True when the frame ends."""
        return self.receive_up_to(body, self.frame.length)

    cdef bint receive_up_to(self, char* body, size_t end) noexcept nogil:
        """As receive_body(), where `body` has room for only the first `end` bytes so far."""
        cdef size_t left, taken, got
        cdef iovec parts[2]
        while True:
            taken = min(end - self.body_read, self.ahead_end - self.ahead_start)
            if body:
                memcpy(body + self.body_read, self.ahead + self.ahead_start, taken)
            self.ahead_start += taken
            self.body_read += taken
            left = end - self.body_read
            if left == 0:
                self.in_frame = end < self.frame.length
                return not self.in_frame
            parts[0] = iovec(body + self.body_read, left) if body else iovec(NULL, 0)
            # What follows a long body is often another, which should go straight to its place too.
            parts[1] = iovec(&self.ahead[0], <size_t>FRAME_BYTES if body else sizeof(self.ahead))
            got = self.account(self.stream.read(parts, 2))
            if got == 0:
                return False
            taken = min(got, parts[0].iov_len)
            self.body_read += taken
            self.ahead_start, self.ahead_end = 0, got - taken

    cdef bint is_mid_frame(self) noexcept nogil:
        return self.in_frame or self.ahead_start != self.ahead_end

    cdef char* queue(self, size_t size) noexcept nogil:
        cdef char* room = self.outbox.claim(size)
        if not room:
            self.failure = ENOMEM
        return room

    cdef char* claim(self, size_t length) noexcept nogil:
        """Room for a body, in the stream itself if it can be. post() sends it. NULL on failure."""
        self.stop_borrowing()
        self.claimed = NULL
        if not self.outbox.size():
            self.claimed = self.stream.reserve(FRAME_BYTES + length)
        self.claimed_in_place = self.claimed != NULL
        if not self.claimed_in_place:
            self.claimed = self.queue(FRAME_BYTES + length)
        return self.claimed + FRAME_BYTES if self.claimed else NULL

    cdef void post(self, const Frame* frame) noexcept nogil:
        cdef size_t size = <size_t>FRAME_BYTES + frame.length
        encode_frame(frame, self.claimed)
        if self.claimed_in_place:
            self.stream.publish(size)
            self.moved_bytes += size
        else:
            self.outbox.push(size)

    cdef void post_copy(self, Frame frame, const char* body) noexcept nogil:
        cdef char* room = self.claim(frame.length)
        if room:
            memcpy(room, body, frame.length)
            self.post(&frame)

    cdef void post_borrowed(
        self, Frame frame, const Commit* header, iovec first, iovec second
    ) noexcept nogil:
        """Sends a body made of `header`, if any, and two arrays, straight from where they lie.

        They are borrowed until flush() returns True, or until stop_borrowing().
        """
        cdef size_t prefix = COMMIT_BYTES if header else 0
        self.stop_borrowing()
        cdef char* room = self.queue(FRAME_BYTES + prefix)
        if not room:
            return
        frame.length = prefix + first.iov_len + second.iov_len
        encode_frame(&frame, room)
        if header:
            encode_header(header, room + FRAME_BYTES)
        self.outbox.push(FRAME_BYTES + prefix)
        self.borrowed[0], self.borrowed[1] = first, second

    cdef void stop_borrowing(self) noexcept nogil:
        """Copies what is left of a borrowed body, since a frame that has begun must be finished."""
        cdef char* room
        cdef int i
        for i in range(2):
            if self.borrowed[i].iov_len:
                room = self.queue(self.borrowed[i].iov_len)
                if room:
                    memcpy(room, self.borrowed[i].iov_base, self.borrowed[i].iov_len)
                    self.outbox.push(self.borrowed[i].iov_len)
                self.borrowed[i].iov_len = 0

    cdef size_t unsent_bytes(self) noexcept nogil:
        return self.outbox.size() + self.borrowed[0].iov_len + self.borrowed[1].iov_len

    cdef bint flush(self) noexcept nogil:
        """Writes what the stream will take. True when nothing is left."""
        cdef iovec parts[3]
        cdef size_t sent, taken
        cdef int i
        while self.unsent_bytes() and not self.failure:
            parts[0] = iovec(self.outbox.front(), self.outbox.size())
            parts[1], parts[2] = self.borrowed[0], self.borrowed[1]
            sent = self.account(self.stream.write(parts, 3))
            if sent == 0:
                return False
            taken = min(sent, self.outbox.size())
            self.outbox.pop(taken)
            for i in range(2):
                sent -= taken
                taken = min(sent, self.borrowed[i].iov_len)
                self.borrowed[i].iov_base = <char*>self.borrowed[i].iov_base + taken
                self.borrowed[i].iov_len -= taken
        return not self.failure

    cdef int prepare_sleep(self) noexcept nogil:
        """The poll events to sleep on, or 0 if there is work to do first."""
        cdef size_t ahead = self.ahead_end - self.ahead_start
        if self.failure or ahead >= FRAME_BYTES or (ahead and self.in_frame):
            return 0
        return self.stream.prepare_sleep(self.unsent_bytes() != 0)

    # For Python callers: the handshake, and whatever else is too rare to matter.

    def send(
        self, uint16_t op, bytes body not None, *,
        uint16_t status=0, uint64_t request=0, uint64_t table=0, uint64_t ticket=0,
    ):
        self.post_copy(Frame(len(body), op, status, request, table, ticket), body)
        self.flush()

    def receive(self, size_t length_max):
        """The next frame's operation, status and body, or None if it has not all come yet."""
        self.flush()
        if self.receive_header():
            if self.frame.length > length_max:
                raise error(Code.BAD_FRAME, "the peer does not speak stepwire's protocol")
            if self.body is None:
                self.body = bytearray(self.frame.length)
            if self.receive_body(self.body):
                body, self.body = bytes(self.body), None
                return self.frame.op, self.frame.status, body
        if self.failure:
            raise ConnectionError(self.failure, os.strerror(self.failure))
        return None

    def events(self):
        """As prepare_sleep(). Call stream.woke() after the sleep."""
        return self.prepare_sleep()
