"""A stream over two rings in shared memory.

The Unix socket that the segment came over stays open. A byte on it wakes a sleeper, and its end
tells of a dead peer, so one descriptor serves for both.
"""

from libc.errno cimport EAGAIN, ECONNRESET, EINTR, ENOMEM, EPROTO, errno
from posix.uio cimport iovec

from csrc.ring cimport RingSegment, ShrinkGuard, kControlBytes
from stepwire.transports._parts cimport copy, total_bytes
from stepwire.transports._socket_stream cimport SocketStream
from stepwire.transports._stream cimport MSG_DONTWAIT, MSG_NOSIGNAL, POLLIN

import os
import socket

cdef extern from "<sys/socket.h>" nogil:
    Py_ssize_t recv(int fd, void* data, size_t size, int flags)
    Py_ssize_t send(int fd, const void* data, size_t size, int flags)

cdef enum:
    # A long write is published in pieces, so that the reader copies one while we copy the next.
    PIECE_BYTES = 64 << 10

RING_SIZES = [1 << power for power in range(16, 31)]


def segment_bytes(ring_bytes):
    return kControlBytes + 2 * ring_bytes


cdef class ShmStream(SocketStream):
    """Until map() is called, reading waits for the peer to send a segment."""

    cdef RingSegment segment
    cdef ShrinkGuard guard
    cdef int ended  # An errno.

    def __cinit__(self, connected):
        self.in_memory = True

    def __dealloc__(self):
        self.guard.release()

    def map(self, int fd, bint is_server):
        size = os.fstat(fd).st_size
        cdef size_t ring_bytes = max(size - kControlBytes, 0) // 2
        if ring_bytes not in RING_SIZES:
            raise OSError(EPROTO, f"a shared segment cannot have {size} bytes")
        os.posix_fallocate(fd, 0, size)
        cdef int cause
        if not self.segment.map(fd, ring_bytes, is_server):
            cause = errno
            raise OSError(cause, f"cannot map the shared segment: {os.strerror(cause)}")
        if is_server and not self.guard.cover(self.segment.base(), self.segment.bytes()):
            self.segment.unmap()
            raise OSError(ENOMEM, os.strerror(ENOMEM))

    cdef void receive_segment(self) noexcept with gil:
        fds = []
        try:
            _, fds, _, _ = socket.recv_fds(self.socket, 1, 1)
            if len(fds) != 1:
                raise OSError(EPROTO, "the peer sent no segment")
            self.map(fds[0], True)
        except BlockingIOError:
            pass
        except OSError as cause:
            self.ended = cause.errno or EPROTO
        except MemoryError:
            self.ended = ENOMEM
        finally:
            for fd in fds:
                os.close(fd)

    cdef void ring_bell(self) noexcept nogil:
        # If the socket is full the peer has bells to answer already, and if it is gone wake() sees.
        send(self.fd, b"\0", 1, MSG_DONTWAIT | MSG_NOSIGNAL)

    cdef Py_ssize_t read(self, const iovec* parts, int count) noexcept nogil:
        if not self.segment.mapped() and not self.ended:
            self.receive_segment()
        if not self.segment.mapped():
            return -self.ended
        cdef size_t available = self.segment.reader.available()
        if available == 0:
            return -EPROTO if self.segment.reader.corrupt() else -self.ended
        cdef size_t size = min(available, total_bytes(parts, count))
        copy(parts, self.segment.reader.cursor(), size, False)
        if self.segment.reader.consume(size):
            self.ring_bell()
        return size

    cdef Py_ssize_t write(self, const iovec* parts, int count) noexcept nogil:
        if self.ended or not self.segment.mapped():
            return -self.ended
        cdef size_t wanted = min(total_bytes(parts, count), <size_t>PIECE_BYTES)
        cdef size_t size = min(wanted, self.segment.writer.room(wanted))
        if size == 0:
            return -EPROTO if self.segment.writer.corrupt() else 0
        copy(parts, self.segment.writer.cursor(), size, True)
        self.publish(size)
        return size

    cdef char* reserve(self, size_t size) noexcept nogil:
        if not self.segment.mapped() or self.segment.writer.room(size) < size:
            return NULL
        return self.segment.writer.cursor()

    cdef void publish(self, size_t size) noexcept nogil:
        if self.segment.writer.publish(size):
            self.ring_bell()

    cdef int prepare_sleep(self, bint writing) noexcept nogil:
        if self.ended:
            return 0
        if not self.segment.mapped():
            return POLLIN
        if self.segment.reader.prepare_sleep():
            if not writing or self.segment.writer.prepare_sleep():
                return POLLIN
        self.wake(False)
        return 0

    cdef void wake(self, bint signalled) noexcept nogil:
        cdef char bells[64]
        cdef Py_ssize_t result
        if not self.segment.mapped():
            return
        self.segment.reader.wake()
        self.segment.writer.wake()
        if signalled:
            result = recv(self.fd, bells, sizeof(bells), MSG_DONTWAIT)
            if result == 0 or (result < 0 and errno != EAGAIN and errno != EINTR):
                self.ended = ECONNRESET

    def abandon(self):
        self.ended = ECONNRESET
        self.guard.release()
        self.segment.unmap()
        super().abandon()
