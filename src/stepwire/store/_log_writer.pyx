"""Appends records to the log, steps without the GIL, and applies a logged step again."""

from libc.stdint cimport UINT64_MAX, uint32_t, uint64_t
from libc.string cimport memcpy

from csrc.kernels cimport Step
from csrc.merge cimport Merge
from stepwire.store._store cimport Store
from stepwire.wire._codes cimport Code

import os

from stepwire.wire._errors import error

cpdef enum class Kind(int):
    NOTE = 1
    STEP = 2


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
            self.end()

    cdef void append_step(
        self, const LoggedStep* step, const Merge* merge, uint32_t dim
    ) noexcept nogil:
        cdef size_t body_bytes = sizeof(LoggedStep) + merge.size() * row_bytes(dim)
        self.appender.begin(<uint32_t>Kind.STEP, body_bytes)
        self.appender.add(step, sizeof(LoggedStep))
        self.appender.add_merged(merge[0], dim)
        self.end()

    cdef void end(self) noexcept nogil:
        cdef int failure = self.appender.end()
        if failure or self.appender.size() > self.full_bytes:
            self.report(failure)

    cdef void report(self, int failure) noexcept with gil:
        self.full_bytes = UINT64_MAX
        if failure:
            self.on_failure(OSError(failure, os.strerror(failure)))
        else:
            self.on_full()


cdef inline size_t row_bytes(uint32_t dim) noexcept nogil:
    return sizeof(uint64_t) + <size_t>dim * sizeof(float)


cdef class StepReplayer:
    """Holds one step's record at a time. One that makes no sense is a ValueError."""

    cdef Merge merge
    cdef LoggedStep step
    cdef bytes body

    def read(self, bytes body not None):
        """Returns the step's table id, clock, session, rank, and number in its session."""
        if <size_t>len(body) < sizeof(LoggedStep):
            raise ValueError("a step's record is too short")
        self.body = body
        memcpy(&self.step, <const char*>body, sizeof(LoggedStep))
        return self.step.table, self.step.clock, self.step.session, self.step.rank, self.step.step

    def apply(self, Store store not None, uint32_t dim):
        cdef size_t data_bytes = len(self.body) - sizeof(LoggedStep)
        cdef size_t count = data_bytes // row_bytes(dim)
        if data_bytes % row_bytes(dim):
            raise ValueError(f"a step's {data_bytes:,} bytes do not make rows of dim {dim}")
        cdef const uint64_t* keys = <const uint64_t*>(<const char*>self.body + sizeof(LoggedStep))
        cdef Step step = Step(
            self.step.clock, self.step.learning_rate, self.step.divisor, self.step.adds != 0
        )
        if not self.merge.keep_last(keys, <const float*>(keys + count), count, dim):
            raise MemoryError
        cdef Code code = store.apply(&self.merge, &step)
        if code != Code.OK:
            raise error(code, f"cannot apply the logged step {step.clock} again: {store.failure}")
