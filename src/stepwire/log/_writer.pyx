"""Appends records to the log, steps without the GIL, and applies a logged step again."""

from libc.stdint cimport UINT64_MAX, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from csrc.kernels cimport Step
from csrc.merge cimport Merge
from stepwire.store._store cimport Store
from stepwire.wire._codes cimport Code

import os

from stepwire.wire._errors import error

cpdef enum class Kind(int):
    NOTE = 1
    TABLE_STEP = 2  # Only logs of format 1 have these.
    STEP = 3

# The start of a TABLE_STEP. Its keys follow, then their sums.
ctypedef struct LoggedTableStep:
    uint64_t table, session
    int64_t step, clock
    uint32_t rank, divisor
    float learning_rate
    uint32_t adds


cdef class LogWriter:
    """For one thread. An append never raises: it calls `on_failure(OSError)` before it returns.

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
            self.appender.end()
            self.sync_now()

    def sync(self):
        """A note is synced at once. With `sync`, steps wait for this, so that they share it."""
        with nogil:
            self.sync_now()

    cdef void begin_step(self, const LoggedStep* step, size_t rows, size_t floats) noexcept nogil:
        """The caller adds the rest of the record to `appender`, ends it, and calls check()."""
        self.appender.begin(<uint32_t>Kind.STEP, step_bytes(step.tables, rows, floats))
        self.appender.add(step, sizeof(LoggedStep))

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


cdef inline size_t step_bytes(size_t tables, size_t rows, size_t floats) noexcept nogil:
    cdef size_t start = sizeof(LoggedStep) + tables * sizeof(LoggedTable)
    return start + rows * sizeof(uint64_t) + floats * sizeof(float)


cdef class StepPart:
    """One table's part in a logged step. `stamp` is 0 unless it can be undone."""

    cdef readonly uint64_t table, stamp
    cdef readonly int64_t clock
    cdef readonly bint is_skipped
    cdef float learning_rate
    cdef uint32_t dim  # Format 1 has none, and its rows take up the rest of the record.
    cdef size_t rows, keys_at, sums_at


cdef class StepReplayer:
    """Holds one step's record at a time. One that makes no sense is a ValueError."""

    cdef Merge merge
    cdef LoggedStep step
    cdef bytes body

    def read(self, Kind kind, bytes body not None):
        """Returns the step's lead table, session, rank, number in its session, and parts."""
        self.body = body
        parts = self.read_parts() if kind == Kind.STEP else [self.read_only_part()]
        return self.step.lead, self.step.session, self.step.rank, self.step.step, parts

    def apply(self, StepPart part not None, Store store not None, uint32_t dim, int64_t clock):
        """`clock` is how many steps the store has had."""
        cdef size_t rest, row_bytes = sizeof(uint64_t) + <size_t>dim * sizeof(float)
        if not part.dim:
            rest = len(self.body) - part.keys_at
            if rest % row_bytes:
                raise ValueError(f"a step's {rest:,} bytes do not make rows of dim {dim}")
            part.rows = rest // row_bytes
            part.sums_at = part.keys_at + part.rows * sizeof(uint64_t)
        elif part.dim != dim:
            raise ValueError(f"a step has dim {part.dim} for a table of dim {dim}")
        cdef const char* body = self.body
        cdef const uint64_t* keys = <const uint64_t*>(body + part.keys_at)
        if not self.merge.keep_last(keys, <const float*>(body + part.sums_at), part.rows, dim):
            raise MemoryError
        cdef Step step = Step(
            clock, part.learning_rate, self.step.divisor, self.step.adds != 0, True, part.stamp != 0
        )
        cdef Code code = store.apply(&self.merge, &step)
        if code != Code.OK:
            raise error(code, f"cannot apply the logged step {part.clock} again: {store.failure}")

    cdef void copy_out(self, void* out, size_t at, size_t size) except *:
        if at + size > <size_t>len(self.body):
            raise ValueError("a step's record is too short")
        memcpy(out, <const char*>self.body + at, size)

    cdef list read_parts(self):
        cdef LoggedTable logged
        cdef StepPart part
        cdef size_t n, rows = 0, floats = 0
        self.copy_out(&self.step, 0, sizeof(LoggedStep))
        parts = []
        for n in range(self.step.tables):
            self.copy_out(&logged, step_bytes(n, 0, 0), sizeof(logged))
            if not logged.dim or <size_t>logged.rows * logged.dim > <size_t>len(self.body):
                raise ValueError(f"a step cannot have {logged.rows:,} rows of dim {logged.dim}")
            part = StepPart.__new__(StepPart)
            part.table, part.clock, part.rows = logged.table, logged.clock, logged.rows
            part.dim, part.learning_rate = logged.dim, logged.learning_rate
            part.is_skipped = logged.flags & SKIPPED != 0
            part.stamp = self.step.stamp if logged.flags & UNDOABLE else 0
            part.keys_at = step_bytes(self.step.tables, rows, 0)
            part.sums_at = floats * sizeof(float)
            rows += part.rows
            floats += part.rows * part.dim
            parts.append(part)
        if step_bytes(self.step.tables, rows, floats) != <size_t>len(self.body):
            raise ValueError("a step's rows do not fill its record")
        for part in parts:
            part.sums_at += step_bytes(self.step.tables, rows, 0)
        return parts

    cdef StepPart read_only_part(self):
        cdef LoggedTableStep old
        self.copy_out(&old, 0, sizeof(old))
        self.step = LoggedStep(
            old.table, old.session, old.step, 0, old.rank, old.divisor, old.adds, 1
        )
        cdef StepPart part = StepPart.__new__(StepPart)
        part.table, part.clock, part.learning_rate = old.table, old.clock, old.learning_rate
        part.keys_at = sizeof(old)
        return part
