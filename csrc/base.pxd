from libc.stdint cimport int64_t

cdef extern from "base/array.hpp" namespace "stepwire" nogil:
    cdef cppclass Array[T]:
        bint reserve(size_t count) noexcept
        T* data() noexcept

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

cdef extern from "base/byte_queue.hpp" namespace "stepwire" nogil:
    cdef cppclass ByteQueue:
        size_t size() noexcept
        char* front() noexcept
        char* claim(size_t count) noexcept
        void push(size_t count) noexcept
        void pop(size_t count) noexcept

cdef extern from "base/spinner.hpp" namespace "stepwire" nogil:
    int64_t now_ns() noexcept

    cdef cppclass Spinner:
        @staticmethod
        Spinner patient() noexcept
        bint spin(int64_t now) noexcept
        void found_work(int64_t now) noexcept

cdef extern from "base/monitor.hpp" namespace "stepwire" nogil:
    cdef cppclass Monitor:
        void lock() noexcept
        void unlock() noexcept
        void notify_all() noexcept
        void wait(int64_t timeout_ns) noexcept
        void forget_other_threads() noexcept

cdef extern from "base/crew.hpp" namespace "stepwire" nogil:
    cdef cppclass Crew:
        void help() noexcept
        void stop() noexcept
