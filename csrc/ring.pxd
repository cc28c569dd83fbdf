from libc.stdint cimport uint64_t

cdef extern from "ring/area.hpp" namespace "stepwire" nogil:
    const size_t kAreaBytes

    cdef cppclass OwnArea:
        int create() noexcept
        int populate(size_t offset, size_t size) noexcept
        void vacate(size_t offset, size_t size) noexcept
        int fd() noexcept
        char* base() noexcept
        bint holds(const char* start, size_t size) noexcept
        bint detach(const char* start, size_t size) noexcept

    cdef cppclass PeerArea:
        char* at(uint64_t offset, uint64_t size) noexcept
