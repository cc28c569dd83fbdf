from libc.stdint cimport int64_t, uint64_t

cdef extern from "<span>" namespace "std" nogil:
    cdef cppclass span[T]:
        span() noexcept
        span(T* first, size_t count) noexcept

cdef extern from "base/array.hpp" namespace "stepwire" nogil:
    cdef cppclass Array[T]:
        bint reserve(size_t count) noexcept
        T* data() noexcept

cdef extern from "base/budget.hpp" namespace "stepwire" nogil:
    cdef cppclass Budget:
        size_t limit, stored_limit, total_limit, used, scratch
        bint recovering
        bint allows(size_t bytes) noexcept
        bint has_room(size_t bytes) noexcept
        bint holds_stored() noexcept

cdef extern from "base/scratch.hpp" namespace "stepwire" nogil:
    cdef cppclass Scratch:
        void count_in(Budget* budget) noexcept
        bint trim() noexcept

cdef extern from "base/list.hpp" namespace "stepwire" nogil:
    cdef cppclass Node:
        Node* next
        void* owner
        void init(void* owner) noexcept
        bint alone() noexcept
        void* first() noexcept
        void leave() noexcept
        void append(Node* node) noexcept

cdef extern from "base/buffer_pool.hpp" namespace "stepwire" nogil:
    cdef cppclass Buffer:
        size_t size
        size_t capacity
        char* bytes() noexcept

    cdef cppclass BufferPool:
        Buffer* take(size_t size) noexcept
        void give(Buffer* buffer) noexcept
        void count_in(Budget* budget) noexcept
        void trim() noexcept

cdef extern from "base/spinner.hpp" namespace "stepwire" nogil:
    cdef cppclass Spinner:
        @staticmethod
        Spinner patient() noexcept
        bint may_move
        bint spin(int64_t now) noexcept
        void found_work(int64_t now) noexcept

cdef extern from "base/monitor.hpp" namespace "stepwire" nogil:
    cdef cppclass Monitor:
        void lock() noexcept
        void unlock() noexcept
        void notify_all() noexcept
        void wait(int64_t timeout_ns) noexcept
        void forget_other_threads() noexcept

cdef extern from "base/thread_pool.hpp" namespace "stepwire" nogil:
    cdef cppclass Profile:
        int64_t busy, pulling, merging, finding, writing, shared, shared_work
        uint64_t bytes_in_place

    cdef cppclass ThreadPool:
        Profile profile
        void help() noexcept
        void stop() noexcept

cdef extern from "base/xxh3.hpp" namespace "stepwire" nogil:
    uint64_t xxh3(const char* text, size_t size) noexcept
