from libc.stdint cimport uint32_t, uint64_t

from csrc.base cimport Crew
from csrc.kernels cimport Initializer, Optimizer, Step
from csrc.merge cimport Merge

cdef extern from "table/table.hpp" namespace "stepwire" nogil:
    cdef struct TableSettings:
        uint32_t dim
        Optimizer optimizer
        Initializer initializer

    cdef struct Digest:
        uint64_t high, low

    cdef cppclass Table:
        Table(const TableSettings& settings, Crew* crew) except +
        void pull(const uint64_t* keys, size_t count, bint initial, char* out) noexcept
        bint apply(const Merge& merge, const Step& step) noexcept
        size_t size() noexcept
        size_t bytes() noexcept
        Digest digest() noexcept
