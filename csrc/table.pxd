from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp cimport bool
from libcpp.string cimport string

from csrc.base cimport Budget, ThreadPool, span
from csrc.kernels cimport Initializer, Optimizer, OptimizerKind, Step
from csrc.merge cimport Merged

cdef extern from "table/table.hpp" namespace "stepwire" nogil:
    cdef cppclass Watching:
        size_t bytes
        bool wants_attention
        uint64_t steps
        bint is_full() noexcept
        bint is_out_of_room() noexcept

    cdef cppclass Storage:
        Watching watching
        ThreadPool threads
        Budget budget
        void trim() noexcept

    cdef cppclass TableSettings:
        uint32_t dim
        Optimizer optimizer
        Initializer initializer

    cdef enum class StepResult:
        kReserved, kNoMemory, kNotFinite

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

    cdef cppclass Digest:
        uint64_t high, low
        void add_part(const Part& part) noexcept

    size_t floats_per_row(OptimizerKind kind, size_t dim) noexcept
    void fingerprint(const Part& part, uint64_t* out) noexcept

    cdef cppclass UndoRecord:
        void release() noexcept
        bint complete() noexcept
        size_t size() noexcept
        void count(size_t first, size_t end, Part* part) noexcept
        void copy(size_t first, size_t end, const Part& part) noexcept

    cdef cppclass Table:
        Table(const TableSettings& settings, int64_t clock, Storage* storage) except +
        void locate(const uint64_t* keys, size_t count, uint32_t* ids) noexcept
        void gather(
            const uint64_t* keys, const uint32_t* ids, size_t count, bint initial, char* out
        ) noexcept
        bint undo_step() noexcept
        bint restore_undo(const Part& part) noexcept
        UndoRecord& undo_record() noexcept
        bint reserve_assign(const Merged& rows) noexcept
        void write_assign(const Merged& rows, bint replace, bint keeps_slots) noexcept
        size_t bytes_wanted() noexcept
        void erase(const uint64_t* keys, size_t count) noexcept
        bint restore(const Part& part, bint mostly_known) noexcept
        bint catch_up(int64_t clock, size_t arrivals) noexcept
        size_t size() noexcept
        size_t bytes() noexcept
        size_t bytes_for(size_t rows) noexcept
        Digest digest() noexcept
        uint64_t version() noexcept

cdef extern from "table/multi_table.hpp" namespace "stepwire" nogil:
    cdef struct TablePull:
        Table* table
        const uint64_t* keys
        size_t count
        uint32_t* ids
        char* out

    cdef struct TableChange:
        Table* table
        Merged* merged
        Step step

    void locate(span[TablePull] pulls, bint for_step) noexcept
    void gather(span[TablePull] pulls, bint initial) noexcept
    bint locate_early(span[TablePull] parts) noexcept
    StepResult reserve_step(span[TableChange] changes, size_t* refuser, bint is_logged) noexcept
    void write_step(span[TableChange] changes) noexcept
    void write_step_beside(
        span[TableChange] changes, void (*log)(void*) noexcept nogil, void* context
    ) noexcept

cdef extern from "table/snapshot.hpp" namespace "stepwire" nogil:
    cdef cppclass ChangedKeys:
        ChangedKeys(Table* table, double fraction) except +
        bint reports_next_change
        bint is_lost() noexcept
        bint is_empty() noexcept
        void add_last_step() noexcept
        void lose_track() noexcept

    cdef cppclass Snapshot:
        Snapshot(Table* table, bint weights_only, ChangedKeys* since, bint empties) except +
        bint has_failed() noexcept
        bint is_finished() noexcept
        size_t rows() noexcept
        size_t pre_image_bytes() noexcept
        void rewind() noexcept
        void compare(const uint64_t* keys, const uint64_t* fingerprints, size_t count) noexcept
        void select(size_t entries, Part* part) noexcept
        void copy(const Part& part) noexcept
        void recycle(ChangedKeys* emptied) noexcept

cdef extern from "table/options.hpp" namespace "stepwire" nogil:
    cdef enum:
        STEPWIRE_ADAMW "STEPWIRE_ADAMW"
        STEPWIRE_ADAM_LATE_EPS "STEPWIRE_ADAM_LATE_EPS"
        STEPWIRE_FTRL "STEPWIRE_FTRL"

    ctypedef struct TableOptions "stepwire_table_options":
        uint32_t dim, optimizer, initializer, evict_after
        double initial_accumulator, eps, beta1, beta2, l1, l2, l21, value, low, high, std
        uint64_t seed, min_count, probability_seed
        double probability, weight_decay

    TableSettings table_settings(const string& name, const TableOptions& options) except +

cdef extern from "table/refusals.hpp" namespace "stepwire" nogil:
    string explain_overflow(const Table& table) noexcept
