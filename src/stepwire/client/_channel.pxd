from libc.stdint cimport uint64_t

from csrc.base cimport Array, Node
from stepwire.client._call cimport Part
from stepwire.transports._link cimport Link


cdef class Channel:
    cdef Link link
    cdef bint usable
    cdef uint64_t last_request
    cdef Node unsent, sent
    cdef Part* receiving
    cdef Array[char] scratch

    cdef void enqueue(self, Part* part) noexcept nogil
    cdef void withdraw(self, Part* part) noexcept nogil
    cdef bint is_busy(self) noexcept nogil
    cdef bint pump(self) noexcept nogil
    cdef int prepare_sleep(self) noexcept nogil

    cdef void send(self) noexcept nogil
    cdef void post_frame(self, Part* part) noexcept nogil
    cdef bint receive(self) noexcept nogil
    cdef Part* find(self, uint64_t request) noexcept nogil
    cdef char* destination(self, Part* part, size_t* room) noexcept nogil
    cdef void take_frame(self, Part* part) noexcept nogil
    cdef void rewind(self) noexcept nogil
