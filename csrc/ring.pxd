cdef extern from "ring/segment.hpp" namespace "stepwire" nogil:
    const size_t kControlBytes "stepwire::RingSegment::kControlBytes"

    cdef cppclass RingWriter:
        char* cursor() noexcept
        bint corrupt() noexcept
        size_t room(size_t wanted) noexcept
        bint publish(size_t count) noexcept
        bint prepare_sleep() noexcept
        void wake() noexcept

    cdef cppclass RingReader:
        char* cursor() noexcept
        bint corrupt() noexcept
        size_t available() noexcept
        bint consume(size_t count) noexcept
        bint prepare_sleep() noexcept
        void wake() noexcept

    cdef cppclass RingSegment:
        RingReader reader
        RingWriter writer
        bint map(int fd, size_t ring_bytes, bint is_server) noexcept
        void unmap() noexcept
        bint mapped() noexcept
        char* base() noexcept
        size_t bytes() noexcept

cdef extern from "ring/shrink_guard.hpp" namespace "stepwire" nogil:
    cdef cppclass ShrinkGuard:
        bint cover(char* base, size_t bytes) noexcept
        void release() noexcept
