from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.base cimport Crew
from csrc.kernels cimport Initializer, Optimizer, OptimizerKind, Step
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

    cdef struct Part:
        size_t dim, slot_floats
        size_t rows, counters, deletions
        uint64_t* keys
        float* values
        float* slots
        int64_t* touched
        uint64_t* counter_keys
        uint32_t* counts
        int64_t* counter_touched
        uint64_t* deleted

    size_t floats_per_row(OptimizerKind kind, size_t dim) noexcept
    void fingerprint(const Part& part, uint64_t* out) noexcept

    cdef cppclass Table:
        Table(const TableSettings& settings, int64_t clock, Crew* crew, Budget* budget) except +
        void locate(const uint64_t* keys, size_t count, bint for_step, uint32_t* ids) noexcept
        void gather(
            const uint64_t* keys, const uint32_t* ids, size_t count, bint initial, char* out
        ) noexcept
        bint apply(const Merge& merge, const Step& step) noexcept
        bint assign(const uint64_t* keys, const float* weights, size_t count, bint replace) noexcept
        size_t bytes_wanted() noexcept
        void erase(const uint64_t* keys, size_t count) noexcept
        bint restore(const Part& part) noexcept
        size_t size() noexcept
        size_t bytes() noexcept
        Digest digest() noexcept
        uint64_t version() noexcept
        size_t parts() noexcept
        size_t list_keys(size_t part, uint64_t* keys) noexcept

cdef extern from "table/dump.hpp" namespace "stepwire" nogil:
    cdef cppclass Dump:
        Dump(const Table& table) except +
        bint compare(const uint64_t* keys, const uint64_t* fingerprints, size_t count) noexcept
        bint select(size_t entries, Part* part) noexcept
        void copy(const Part& part) noexcept
