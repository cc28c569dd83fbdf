from libc.stdint cimport uint32_t, uint64_t

from csrc.base cimport Scratch
from csrc.kernels cimport Magnitude

cdef extern from "merge/merge.hpp" namespace "stepwire" nogil:
    cdef struct Rows:
        const uint64_t* keys
        float* grads
        size_t count
        Magnitude peak
        bint is_shared

    cdef enum class MergeResult:
        kMerged, kOverflow, kNoMemory

    cdef cppclass Merged:
        size_t size() noexcept const
        uint32_t dim() noexcept const
        const uint64_t* keys() noexcept const
        void write_means(uint32_t divisor, float* out) noexcept const
        const float* means(uint32_t divisor) noexcept const
        bint is_shared() noexcept const
        uint64_t overflowed_key() noexcept const

    cdef cppclass Merge(Merged):
        Scratch scratch
        bint keep_last(const uint64_t* keys, const float* rows, size_t count, uint32_t dim) noexcept

cdef extern from "merge/distinct.hpp" namespace "stepwire" nogil:
    size_t search_words(size_t count) noexcept
    size_t keep_distinct(uint64_t* keys, size_t count, uint32_t* places, uint32_t* room) noexcept
