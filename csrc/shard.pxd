from libc.stdint cimport uint32_t, uint64_t

cdef extern from "shard/partition.hpp" namespace "stepwire" nogil:
    void partition(
        const uint64_t* keys, size_t count, uint32_t shards, bint by_hash,
        uint64_t* grouped, uint32_t* positions, size_t* starts,
    ) noexcept
    void collect_rows(
        const char* rows, const uint32_t* positions, size_t count, uint32_t dim, char* packed
    ) noexcept
    void spread_rows(
        const char* packed, const uint32_t* positions, size_t count, uint32_t dim, char* rows
    ) noexcept
