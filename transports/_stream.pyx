"""The interface of every transport: a byte stream that never blocks."""

from libc.errno cimport ENOSYS
from posix.uio cimport iovec

import os


cdef Py_ssize_t checked(Py_ssize_t result) except -1:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


cdef class Stream:
    """One thread uses a stream at a time.

    `fd` is the descriptor to sleep on. `in_memory` says that asking for bytes costs no system
    call, so that a waiter should poll the stream itself and not its descriptor.
    """

    cdef Py_ssize_t read(self, const iovec* parts, int count) noexcept nogil:
        """The bytes read; 0 if there are none yet; minus an errno once the stream has ended."""
        return -ENOSYS

    cdef Py_ssize_t write(self, const iovec* parts, int count) noexcept nogil:
        """The bytes taken; 0 if there is no room yet; minus an errno once the stream has ended."""
        return -ENOSYS

    cdef char* reserve(self, size_t size) noexcept nogil:
        """Room to write in place, or NULL if the stream has none now, or never has any."""
        return NULL

    cdef void publish(self, size_t size) noexcept nogil:
        """Sends the first `size` bytes of what reserve() gave."""

    cdef int prepare_sleep(self, bint writing) noexcept nogil:
        """The poll events on `fd` that end a wait to read, or to write too. 0: do not sleep."""
        return POLLIN | POLLOUT if writing else POLLIN

    cdef void wake(self, bint signalled) noexcept nogil:
        """Ends a sleep. `signalled` says that `fd` reported an event."""

    # The same operations, for Python callers. Once the stream has ended they raise OSError.

    def receive(self, size_t size):
        """Up to `size` bytes, and none if none have come yet."""
        cdef bytearray data = bytearray(size)
        cdef iovec part = iovec(<char*>data, size)
        return bytes(data[:checked(self.read(&part, 1))])

    def send(self, bytes data not None):
        """Returns how many of the bytes were taken."""
        cdef iovec part = iovec(<char*>data, len(data))
        return checked(self.write(&part, 1))

    def events(self, bint writing):
        """As prepare_sleep(). Call woke() after the sleep."""
        return self.prepare_sleep(writing)

    def woke(self):
        self.wake(True)

    def close(self):
        """Ends the stream for both sides."""
        self.abandon()

    def abandon(self):
        """Frees this process's share without a word to the peer, as a forked child must."""
