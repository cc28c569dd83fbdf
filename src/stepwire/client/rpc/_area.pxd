from csrc.base cimport Monitor
from csrc.ring cimport OwnArea
from stepwire.client.rpc._call cimport ShardRequest


cdef class Area:
    cdef object __weakref__
    cdef OwnArea own
    cdef Monitor monitor  # The monitor guards which pages are detached.
    cdef bint is_open
    cdef bint is_pinned  # A network card knows the pages, so an open area gives none back.
    cdef size_t never_used, idle_bytes
    cdef dict idle, vacated
    cdef dict in_use  # Each block that an array has is here, with its size by its offset.

    cdef bint holds(self, const char* start, size_t size) noexcept nogil
    cdef bint holds_all(self, const ShardRequest* request) noexcept nogil
    cdef bint detach(self, const char* start, size_t size) noexcept nogil
    cdef size_t take(self, size_t size) except? 0
    cdef give(self, size_t offset, size_t size)
