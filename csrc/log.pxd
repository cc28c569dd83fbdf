from libc.stdint cimport uint32_t, uint64_t
from libcpp cimport bool

from csrc.merge cimport Merged

cdef extern from "log/crc32c.hpp" namespace "stepwire" nogil:
    uint32_t crc32c(uint32_t so_far, const char* data, size_t count) noexcept
    uint32_t crc32c_portable(uint32_t so_far, const char* data, size_t count) noexcept

cdef extern from "log/appender.hpp" namespace "stepwire" nogil:
    cdef cppclass Appender:
        bool owes_sync
        bint attach(int fd, uint64_t size, bint sync) noexcept
        void begin(uint32_t kind, uint64_t body_bytes) noexcept
        void add(const void* data, size_t count) noexcept
        void add_sums(const Merged& merge) noexcept
        void end(bint awaited) noexcept
        void sync() noexcept
        void set_synced(uint64_t size) noexcept
        int failure() noexcept
        void fail(int failure) noexcept
        uint64_t size() noexcept
