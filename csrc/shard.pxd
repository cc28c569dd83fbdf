from libc.stdint cimport uint32_t, uint64_t
from libcpp cimport bool
from posix.uio cimport iovec

cdef extern from "shard/partition.hpp" namespace "stepwire" nogil:
    void partition(
        const uint64_t* keys, size_t count, uint32_t shards, bint by_hash,
        uint64_t* grouped, uint32_t* positions, size_t* starts,
    ) noexcept
    void collect_rows(
        const char* rows, const uint32_t* positions, size_t count, uint32_t dim, char* packed
    ) noexcept

cdef extern from "shard/split.hpp" namespace "stepwire" nogil:
    cdef struct TableSplit:
        size_t count
        uint64_t* given
        uint64_t* keys
        size_t* starts
        uint32_t* places
        bool* is_repeat

    void split_keys(
        const TableSplit& split, uint32_t shards, bint by_hash, bint finds_repeats, uint32_t* room
    ) noexcept

cdef extern from "shard/patch.hpp" namespace "stepwire" nogil:
    size_t patch_bytes_max(size_t size) noexcept
    size_t make_patch(const char* earlier, const char* later, size_t size, char* patch) noexcept
    bint apply_patch(const char* patch, size_t length, const iovec* buffers, size_t size) noexcept
