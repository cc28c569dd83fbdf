"""The interface of every transport: a byte stream that never blocks."""

from libc.errno cimport ENOSYS
from posix.uio cimport iovec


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

    def close(self):
        """Ends the stream for both sides."""
        self.abandon()

    def abandon(self):
        """Frees this process's share without a word to the peer, as a forked child must."""
