from libc.stdint cimport uint64_t
from posix.uio cimport iovec

from csrc.base cimport ByteQueue
from stepwire.transports._stream cimport Stream
from stepwire.wire._codec cimport Commit, Frame

cdef enum:
    # Brings a small frame in with its header, in one system call.
    LOOKAHEAD_BYTES = 4096


cdef class Link:
    cdef readonly Stream stream
    cdef readonly int failure  # An errno, once the link is of no more use.
    cdef uint64_t moved_bytes
    cdef Frame frame
    cdef bint in_frame
    cdef size_t body_read
    cdef char ahead[LOOKAHEAD_BYTES]
    cdef size_t ahead_start, ahead_end
    cdef ByteQueue outbox
    cdef iovec borrowed[2]
    cdef char* claimed
    cdef bint claimed_in_place
    cdef bytearray body

    cdef bint receive_header(self) noexcept nogil
    cdef bint receive_body(self, char* body) noexcept nogil
    cdef bint receive_up_to(self, char* body, size_t end) noexcept nogil
    cdef bint is_mid_frame(self) noexcept nogil
    cdef char* claim(self, size_t length) noexcept nogil
    cdef void post(self, const Frame* frame) noexcept nogil
    cdef void post_copy(self, Frame frame, const char* body) noexcept nogil
    cdef void post_borrowed(
        self, Frame frame, const Commit* header, iovec first, iovec second
    ) noexcept nogil
    cdef void stop_borrowing(self) noexcept nogil
    cdef size_t unsent_bytes(self) noexcept nogil
    cdef bint flush(self) noexcept nogil
    cdef int prepare_sleep(self) noexcept nogil

    cdef size_t account(self, Py_ssize_t result) noexcept nogil
    cdef char* queue(self, size_t size) noexcept nogil
