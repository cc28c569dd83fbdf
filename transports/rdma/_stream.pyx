"""A stream over a queue pair.

The TCP connection that set it up stays open, because an idle queue pair never learns that its peer
has died. `fd` is an epoll descriptor that joins that socket and the completion channel.
"""

from libc.errno cimport ECONNABORTED, EPROTO
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from posix.uio cimport iovec

from stepwire.transports._stream cimport POLLIN, Stream

import os
import select
import threading
import time

from stepwire.transports._forks import close_in_children

cdef extern from "remote_rings.hpp" nogil:
    cdef struct ibv_mr:
        void* addr
        uint32_t rkey

cdef extern from "remote_rings.hpp" namespace "stepwire" nogil:
    cdef struct QueuePeer:
        uint32_t number, first_packet, mtu_bytes
        uint16_t lid
        uint8_t gid[16]

    cdef cppclass QueuePair:
        int open(const char* device, uint8_t port, uint8_t gid_index) noexcept
        int connect(const QueuePeer& peer, uint32_t first_packet) noexcept
        uint32_t number() noexcept
        int fd() noexcept
        bint take_event() noexcept

    cdef cppclass RemoteRings:
        QueuePair queue
        int pin(size_t ring_bytes) noexcept
        const ibv_mr& inbox() noexcept
        void aim(uint64_t address, uint32_t key) noexcept
        void knock() noexcept
        bint has_heard() noexcept
        Py_ssize_t read(const iovec* parts, int count) noexcept
        Py_ssize_t write(const iovec* parts, int count) noexcept
        char* reserve(size_t size) noexcept
        void publish(size_t size) noexcept
        bint prepare_sleep(bint writing) noexcept
        bint listen() noexcept
        bint has_delivered() noexcept
        void end(int cause) noexcept
        int ended() noexcept
        void close() noexcept
        void abandon() noexcept

cdef enum Phase:
    SETTING_UP
    RUNNING
    FAILED  # In its set-up.
    CLOSED

# How long close() gives the last bytes to arrive. It covers a few lost packets.
_LINGER_SECONDS = 1.0


cdef int check(int cause) except -1:
    if cause:
        raise OSError(cause, os.strerror(cause))
    return 0


cdef class RdmaStream(Stream):
    """Takes over `lifeline`, the TCP connection. It carries no bytes until start()."""

    cdef RemoteRings rings
    cdef Phase phase
    cdef Stream lifeline
    cdef object epoll, setting_up
    cdef bint is_server

    def __init__(self, Stream lifeline not None):
        self.in_memory = True
        self.lifeline = lifeline
        self.epoll = select.epoll()
        self.fd = self.epoll.fileno()
        self.epoll.register(lifeline.fd, select.EPOLLIN)
        close_in_children(self)

    # The steps of the set-up, in order. They raise OSError.

    def set_up_when_read(self, setting_up):
        """For a server. Reads advance the generator, which refuses by ending before start()."""
        self.setting_up, self.is_server = setting_up, True

    def open(self, str device not None, uint8_t port, uint8_t gid_index):
        """Creates the queue pair, and returns its number."""
        cdef bytes encoded = os.fsencode(device)
        cdef const char* name = encoded
        cdef int cause
        with nogil:
            cause = self.rings.queue.open(name, port, gid_index)
        check(cause)
        self.epoll.register(self.rings.queue.fd(), select.EPOLLIN)
        return self.rings.queue.number()

    def connect(self, ours, theirs):
        """Joins the queue pairs that the two offers describe."""
        cdef QueuePeer peer
        cdef uint32_t first_packet = ours.psn
        cdef bytes gid = bytes.fromhex(theirs.gid)
        cdef int cause
        peer.number, peer.first_packet, peer.lid = theirs.qp, theirs.psn, theirs.lid
        peer.mtu_bytes = min(ours.mtu, theirs.mtu)
        memcpy(peer.gid, <const char*>gid, sizeof(peer.gid))
        with nogil:
            cause = self.rings.queue.connect(peer, first_packet)
        check(cause)

    def knock(self):
        self.rings.knock()

    def has_heard(self):
        """Whether a write has come. If not, `fd` tells of the first, or of our own failing."""
        while not self.rings.listen():
            pass
        check(self.rings.ended())
        return self.rings.has_heard()

    def pin(self, size_t ring_bytes):
        """Creates the rings, and returns the address and key of the one that the peer writes."""
        cdef int cause
        with nogil:
            cause = self.rings.pin(ring_bytes)
        check(cause)
        return <uintptr_t>self.rings.inbox().addr, self.rings.inbox().rkey

    def start(self, uint64_t address, uint32_t key):
        self.rings.aim(address, key)
        self.phase = RUNNING

    cdef void advance_set_up(self) noexcept with gil:
        try:
            next(self.setting_up)
        except StopIteration:
            self.setting_up = None
            if self.phase == SETTING_UP:
                self.phase = FAILED

    cdef Py_ssize_t read(self, const iovec* parts, int count) noexcept nogil:
        if self.phase == SETTING_UP:
            self.advance_set_up()
        if self.phase == RUNNING:
            return self.rings.read(parts, count)
        return 0 if self.phase == SETTING_UP else -ECONNABORTED

    cdef Py_ssize_t write(self, const iovec* parts, int count) noexcept nogil:
        if self.phase == SETTING_UP:
            self.advance_set_up()
        if self.phase == RUNNING:
            return self.rings.write(parts, count)
        return 0 if self.phase == SETTING_UP else -ECONNABORTED

    cdef char* reserve(self, size_t size) noexcept nogil:
        return self.rings.reserve(size) if self.phase == RUNNING else NULL

    cdef void publish(self, size_t size) noexcept nogil:
        self.rings.publish(size)

    cdef int prepare_sleep(self, bint writing) noexcept nogil:
        if self.phase == RUNNING:
            return POLLIN if self.rings.prepare_sleep(writing) else 0
        return POLLIN if self.phase == SETTING_UP else 0

    cdef void wake(self, bint signalled) noexcept nogil:
        # If the socket has something to say as well, `fd` stays readable.
        if signalled and self.phase != CLOSED and not self.rings.queue.take_event():
            if self.phase == RUNNING:
                self.check_lifeline()

    cdef void check_lifeline(self) noexcept nogil:
        cdef char byte
        cdef iovec part = iovec(&byte, 1)
        cdef Py_ssize_t result = self.lifeline.read(&part, 1)
        if result:
            self.rings.end(-result if result < 0 else EPROTO)

    def close(self):
        cdef Phase was = self.phase
        self.phase, self.setting_up = CLOSED, None
        if was == CLOSED:
            return
        if was != RUNNING or self.rings.has_delivered():
            self._release()
        elif not self.is_server:
            self._linger()
        else:
            # A server's threads wait for no peer. An interpreter that is exiting starts no more.
            try:
                threading.Thread(target=self._linger, name="stepwire-linger", daemon=False).start()
            except RuntimeError:
                self._linger()

    def _linger(self):
        """Destroying a queue pair discards what it has yet to send, such as a refusal."""
        deadline = time.monotonic() + _LINGER_SECONDS
        try:
            while not self.rings.has_delivered() and (left := deadline - time.monotonic()) > 0:
                if self.epoll.poll(left) and not self.rings.queue.take_event():
                    self.check_lifeline()
        finally:
            self._release()

    def _release(self):
        # In this order, a peer that sees the end and dials again finds the memory free.
        with nogil:
            self.rings.close()
        self.fd = -1
        self.epoll.close()
        self.lifeline.close()

    def abandon(self):
        self.phase, self.fd = CLOSED, -1
        self.rings.abandon()
        self.epoll.close()
        self.lifeline.abandon()
