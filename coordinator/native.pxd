# Declares the library's coordinator to Cython.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.string cimport string

from csrc.base cimport Budget, Buffer, BufferPool, ThreadPool, span
from csrc.merge cimport Merged, Rows
from csrc.ring cimport PeerArea
from stepwire.wire.native cimport Directory, Section, WireHeader

cdef extern from "coordinator/core/requests.hpp" namespace "stepwire" nogil:
    cdef cppclass Steps

    cdef enum class Mode:
        kRaw, kSync, kAsync, kGeo

    cdef cppclass Workspace:
        BufferPool pool
        ThreadPool* threads
        size_t held_bytes_max
        void count_in(Budget* budget) noexcept
        void trim() noexcept

    cdef cppclass Session:
        WireHeader config
        Mode mode
        bint is_narrow
        int64_t committed
        int failure
        bint is_live() noexcept
        bint is_opened() noexcept
        bint is_asynchronous() noexcept
        bint narrows(const Member& table) noexcept

    cdef cppclass ChunkCollector:
        bint empty() noexcept

    cdef struct Seat:
        uint64_t ticket, client, connection
        bint connected, closed
        int64_t steps
        uint64_t series

    cdef cppclass Roster:
        Seat& operator[](uint32_t rank) noexcept
        bint all_taken() noexcept
        void take(
            uint32_t rank, uint64_t ticket, uint64_t client, int64_t steps, uint64_t series
        ) noexcept

    cdef cppclass PastSession:
        uint64_t id
        int64_t committed
        bint failed
        string cause

    cdef cppclass History:
        bint reserve() noexcept
        void add(PastSession past) noexcept
        const PastSession* find(uint64_t id) noexcept
        size_t size() noexcept
        const PastSession& operator[](size_t n) noexcept

    cdef enum class RepairMove:
        kStep, kUnevenStep, kConfirm, kFreeze, kUndo, kLevel, kThaw

    cdef cppclass Hashes:
        uint64_t history, stamp
        void chain(uint64_t change) noexcept

    cdef cppclass RepairState:
        RepairState() noexcept
        RepairState(bint is_undoable, bint is_uneven, bint is_frozen) noexcept
        Hashes now, undone
        uint64_t step_session, epoch
        bint step_is_skip
        bint allows(RepairMove move) noexcept
        void take(RepairMove move) noexcept
        bint is_undoable() noexcept
        bint is_uneven() noexcept
        bint is_frozen() noexcept

    cdef cppclass Member:
        string name
        uint32_t dim, pauses
        int64_t clock, skipped
        RepairState repair
        uint64_t generation, id
        bint is_dense, can_skip, can_undo
        Steps* lead
        void* served_table

    cdef cppclass Members "std::span<stepwire::Member* const>":
        Members() noexcept
        Members(Member** first, size_t count) noexcept
        size_t size() noexcept const
        Member* operator[](size_t n) noexcept const

    cdef cppclass Sections "std::span<const stepwire::Section>":
        size_t size() noexcept const
        const Section& operator[](size_t n) noexcept const

    cdef cppclass EarlyChunk:
        Members tables
        Sections sections
        const uint64_t* keys

    bint take_early "stepwire::ChunkCollector::take_early"(
        Workspace* workspace, EarlyChunk* chunk
    ) noexcept

    cdef cppclass TableStep:
        Member* table
        span[Rows] chunks
        size_t rows
        Merged merged
        float learning_rate
        bint is_skipped, is_undoable, is_written

    cdef cppclass TableSteps "std::span<stepwire::TableStep>":
        TableSteps() noexcept
        TableSteps(TableStep* first, size_t count) noexcept
        size_t size() noexcept const
        TableStep& operator[](size_t n) noexcept const

    cdef cppclass MergedStep:
        const Member* lead
        TableSteps tables
        WireHeader header
        Mode mode
        uint64_t stamp
        bint is_replay

    cdef struct Sink:
        int (*apply)(void* context, const MergedStep& step, string* cause) noexcept nogil
        void* context

    cdef enum class Notice "stepwire::Observer::Notice":
        kStarted, kConfirmed, kRankClosed, kFailed, kAbortedEarly

    cdef struct Observer:
        void (*notify)(void* context, Notice notice, uint64_t subject) noexcept nogil
        void* context

    cdef cppclass Steps:
        Steps(string name, uint32_t dim, Workspace* workspace, Sink sink) except +
        Member own
        Sink sink
        Observer observer
        Session session
        ChunkCollector chunks
        Roster roster
        History history
        bint reserve(uint32_t world, size_t tables) noexcept
        int start(Session started, int64_t staleness, Members others) noexcept
        Members members() noexcept
        int replay(
            int64_t step, uint32_t rank, uint64_t stamp, TableSteps tables, string* cause
        ) noexcept
        void confirm(int64_t step) noexcept
        void realign(bint resend) noexcept
        void commit_complete() noexcept
        void close_rank(uint32_t rank) noexcept
        void end() noexcept
        void drop_chunks(uint32_t rank) noexcept
        void fail(int status, string cause) noexcept
        void pause() noexcept
        void resume() noexcept
        uint64_t changes() noexcept

    bint is_awaited(const Steps& steps, uint32_t rank) noexcept

    cdef struct Sender:
        uint64_t ticket, connection
        uint32_t earlier_steps

    cdef struct Chunk:
        Buffer* payload
        const Directory* directory
        PeerArea* area

    int exchange(Steps* steps, const WireHeader& header, Chunk* chunk, int64_t* committed) noexcept
    bint resume_seat(Steps* steps, const WireHeader& header, Sender sender) noexcept
    int commit(
        Steps* steps, const WireHeader& header, Sender sender, Chunk* chunk, int64_t* committed
    ) noexcept
    int poll_commit(
        const Steps& steps, const WireHeader& header, Sender sender, int64_t* committed
    ) noexcept
    int poll_pull(const Steps& steps, const WireHeader& header, Sender sender) noexcept

cdef extern from "coordinator/core/refusals.hpp" namespace "stepwire" nogil:
    string explain(const Steps& steps, int status, const WireHeader& header) noexcept
    string in_table(const Steps& steps, const Member& table) noexcept
