from libc.stdint cimport uint32_t, uint64_t

from csrc.base cimport Crew
from csrc.kernels cimport Initializer, Optimizer, Step
from csrc.merge cimport Merge

cdef extern from "table/table.hpp" namespace "stepwire" nogil:
    const size_t kPartEntriesMax "stepwire::Entries::kPartEntriesMax"

    cdef cppclass Budget:
        size_t limit, used

    cdef struct Admission:
        uint32_t min_count
        double chance
        uint64_t seed

    cdef struct TableSettings:
        uint32_t dim
        Optimizer optimizer
        Initializer initializer
        Admission admission
        uint32_t evict_after

    cdef struct Digest:
        uint64_t high, low

    cdef cppclass Table:
        Table(const TableSettings& settings, Crew* crew, Budget* budget) except +
        void locate(const uint64_t* keys, size_t count, bint for_step, uint32_t* ids) noexcept
        void gather(
            const uint64_t* keys, const uint32_t* ids, size_t count, bint initial, char* out
        ) noexcept
        bint apply(const Merge& merge, const Step& step) noexcept
        bint assign(const uint64_t* keys, const float* weights, size_t count, bint replace) noexcept
        size_t bytes_wanted() noexcept
        void erase(const uint64_t* keys, size_t count) noexcept
        size_t size() noexcept
        size_t bytes() noexcept
        Digest digest() noexcept
        uint64_t version() noexcept
        size_t parts() noexcept
        size_t list_keys(size_t part, uint64_t* keys) noexcept
