from libc.stdint cimport uint32_t, uint64_t

from csrc.base cimport Buffer, BufferPool

cdef extern from "merge/merge.hpp" namespace "stepwire" nogil:
    cdef struct Rows:
        const uint64_t* keys
        float* grads
        size_t count

    cdef enum class MergeResult:
        kMerged, kOverflow, kNoMemory

    cdef cppclass Merge:
        bint keep_last(const uint64_t* keys, const float* rows, size_t count, uint32_t dim) noexcept
        size_t size() noexcept const
        const uint64_t* keys() noexcept const
        void write_means(uint32_t divisor, float* out) noexcept const
        uint64_t overflowed_key() noexcept const

cdef extern from "merge/held_chunks.hpp" namespace "stepwire" nogil:
    cdef cppclass HeldChunks:
        void reset(BufferPool* pool) noexcept
        void clear() noexcept
        void drop(uint32_t rank) noexcept
        bint keep(
            uint32_t rank, uint32_t chunk, uint32_t chunks, Buffer* payload, Rows rows
        ) noexcept
        Buffer* find(uint32_t rank, uint32_t chunk) noexcept
        uint32_t announced(uint32_t rank) noexcept
        bint is_complete(uint32_t rank) noexcept
        uint32_t complete_ranks() noexcept
        bint empty() noexcept
        size_t bytes() noexcept
        size_t cost(const Buffer* payload) noexcept
        MergeResult merge_into(Merge* merge, uint32_t first, uint32_t end, uint32_t dim) noexcept
