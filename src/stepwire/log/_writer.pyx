"""Appends records to the log. What comes with every step needs no GIL."""

from libc.errno cimport EIO
from libc.stdint cimport UINT64_MAX, int64_t, uint32_t, uint64_t
from libc.stdio cimport snprintf

from stepwire.coordinator.native cimport MergedStep, Mode, TableStep

import os

cpdef enum class Kind(int):
    NOTE = 1
    STEP_OF_FORMAT_1 = 2
    STEP = 3
    MARK = 4

cpdef enum class Flag(int):
    SKIPPED = 1
    UNDOABLE = 2

# The start of a step's record. A LoggedTable follows for each of its tables, then all their keys,
# and then all their sums.
ctypedef struct LoggedStep:
    uint64_t lead, session
    int64_t step
    uint64_t stamp
    uint32_t rank, divisor, adds, tables

ctypedef struct LoggedTable:
    uint64_t table
    int64_t clock
    uint32_t rows, dim
    float learning_rate
    uint32_t flags


cdef class LogWriter:
    """One thread at a time appends. An append never raises, but calls `on_failure(OSError)`.

    The append that passes `full_bytes` calls `on_full()`, and lifts that limit.
    """

    def __cinit__(self, on_full, on_failure):
        self.on_full, self.on_failure = on_full, on_failure
        self.full_bytes = UINT64_MAX

    def attach(self, int fd, uint64_t size, bint sync):
        """Goes on in this file, after its first `size` bytes."""
        if not self.appender.attach(fd, size, sync):
            raise MemoryError

    @property
    def size(self):
        return self.appender.size()

    def append_note(self, bytes line not None, bytes data not None=b""):
        cdef const char* line_start = line
        cdef const char* data_start = data
        cdef size_t line_bytes = len(line), data_bytes = len(data)
        with nogil:
            self.appender.begin(<uint32_t>Kind.NOTE, line_bytes + 1 + data_bytes)
            self.appender.add(line_start, line_bytes)
            self.appender.add(b"\n", 1)
            self.appender.add(data_start, data_bytes)
            self.appender.end(True)
            self.sync_now()

    def sync(self):
        """A note is synced at once. With `sync`, steps wait for this, so that they share it."""
        with nogil:
            self.sync_now()

    def set_synced(self, uint64_t size):
        """Without `sync`: the caller has synced so much of this log, its name, and earlier logs."""
        self.appender.set_synced(size)

    def append_mark(self):
        """Appends a record that keeps no change. Its header says how much has been synced."""
        self.appender.begin(<uint32_t>Kind.MARK, 0)
        self.appender.end(False)
        self.check()

    def abandon(self):
        """From now on every append fails, and writes nothing."""
        self.appender.fail(EIO)

    cdef void append_step(self, const MergedStep* step) noexcept nogil:
        """A helper thread may run this. The log's own thread then calls check()."""
        cdef size_t n, count = step.tables.size()
        cdef size_t size = sizeof(LoggedStep) + count * sizeof(LoggedTable)
        cdef LoggedStep logged = LoggedStep(
            step.lead.id, step.header.session, step.header.step, step.stamp, step.header.rank,
            step.header.divisor, step.mode == Mode.kGeo, count,
        )
        cdef LoggedTable table
        for n in range(count):
            table = describe(&step.tables[n])
            size += table.rows * (sizeof(uint64_t) + table.dim * sizeof(float))
        self.appender.begin(<uint32_t>Kind.STEP, size)
        self.appender.add(&logged, sizeof(logged))
        for n in range(count):
            table = describe(&step.tables[n])
            self.appender.add(&table, sizeof(table))
        for n in range(count):
            size = step.tables[n].merged.size() * sizeof(uint64_t)
            self.appender.add(step.tables[n].merged.keys(), size)
        for n in range(count):
            self.appender.add_sums(step.tables[n].merged)
        self.appender.end(True)

    cdef void append_confirmation(self, uint64_t table, int64_t step) noexcept nogil:
        """Appends `Happened(table, Confirmed(step))`, which shares the sync of the next record.

        No reply waits for this note: without it, a recovery only keeps an undo record for longer.
        """
        cdef char line[128]
        cdef int size = snprintf(
            line, sizeof(line), b'{"type":"Happened","table":%llu,"event":["confirmed",%lld]}\n',
            <unsigned long long>table, <long long>step,
        )
        self.appender.begin(<uint32_t>Kind.NOTE, size)
        self.appender.add(line, size)
        self.appender.end(False)
        self.check()

    cdef void sync_now(self) noexcept nogil:
        self.appender.sync()
        self.check()

    cdef void check(self) noexcept nogil:
        cdef int failure = self.appender.failure()
        if failure or self.appender.size() > self.full_bytes:
            self.report(failure)

    cdef void report(self, int failure) noexcept with gil:
        self.full_bytes = UINT64_MAX
        if failure:
            self.on_failure(OSError(failure, os.strerror(failure)))
        else:
            self.on_full()


cdef inline LoggedTable describe(const TableStep* part) noexcept nogil:
    cdef uint32_t flags = <uint32_t>Flag.SKIPPED if part.is_skipped else 0
    if part.is_undoable:
        flags |= <uint32_t>Flag.UNDOABLE
    return LoggedTable(
        part.table.id, part.table.clock, part.merged.size(), part.table.dim, part.learning_rate,
        flags,
    )
