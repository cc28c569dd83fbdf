"""The coordinator for servers that bring their own transport and storage."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from csrc.base cimport Buffer
from csrc.merge cimport Merge
from stepwire.coordinator._steps cimport Sink, Steps, Workspace
from stepwire.wire._codec cimport Commit, decode_payload, explain_payload, to_python
from stepwire.wire._codes cimport Code

import threading

import numpy as np

from stepwire.coordinator._steps import HELD_BYTES_DEFAULT
from stepwire.wire import _checks
from stepwire.wire._codec import as_bytes
from stepwire.wire._errors import error


cdef str describe(object raised):
    # An exception that left call() would be printed, and the failed step would count as applied.
    try:
        return str(repr(raised))
    except BaseException:
        return type(raised).__name__


cdef class CallbackSink(Sink):
    cdef str table
    cdef object callback
    cdef object raised

    cdef Code apply(self, const Merge* merge, const Commit* header, int64_t clock) noexcept nogil:
        return self.call(merge, header) if merge.size() else Code.OK

    cdef Code call(self, const Merge* merge, const Commit* header) noexcept with gil:
        cdef uint64_t[::1] key_view
        cdef float[:, ::1] grad_view
        try:
            key_view = keys = np.empty(merge.size(), np.uint64)
            grad_view = grads = np.empty((merge.size(), header.dim), np.float32)
            with nogil:
                memcpy(&key_view[0], merge.keys(), merge.size() * sizeof(uint64_t))
                merge.write_means(header.divisor, &grad_view[0, 0])
            self.callback(self.table, keys, grads, to_python(header))
        except BaseException as raised:
            self.raised = raised
            self.failure = describe(raised)
            return Code.APPLY_FAILED
        return Code.OK


cdef class LockedTable:
    """One table's steps, for one thread at a time."""

    cdef Steps steps
    cdef CallbackSink sink
    cdef object lock
    cdef bint busy

    def __cinit__(self, str name, object apply, size_t held_bytes):
        self.sink = CallbackSink()
        self.sink.table, self.sink.callback = name, apply
        self.steps = Steps(name, 0, Workspace(held_bytes), self.sink)
        self.lock = threading.RLock()

    def exchange(self, const unsigned char[::1] payload):
        with self.lock:
            if self.busy:
                raise error(Code.UNSUPPORTED, "apply cannot call exchange on its own table")
            self.busy = True
            try:
                return self.judge(<const char*>&payload[0], payload.shape[0])
            finally:
                self.busy = False

    cdef object judge(self, const char* data, size_t size):
        cdef Commit header
        cdef int64_t committed = -1
        cdef Code code
        cdef Buffer* copy = self.steps.workspace.pool.take(size)
        if not copy:
            raise error(Code.OUT_OF_MEMORY, f"not enough memory for a payload of {size} bytes")
        try:
            with nogil:
                memcpy(copy.bytes(), data, size)
                code = decode_payload(copy.bytes(), size, &header)
            if code != Code.OK:
                raise error(code, explain_payload(copy.bytes(), size))
            with nogil:
                code = self.steps.exchange(&header, &copy, &committed)
        finally:
            self.steps.workspace.pool.give(copy)
        if code == Code.OK:
            return committed
        raised, self.sink.raised = self.sink.raised, None
        if raised is not None and not isinstance(raised, Exception):
            raise raised  # Ctrl-C and exits keep their meaning.
        raise error(code, self.steps.explain(code, &header)) from raised


cdef class Coordinator:
    """Calls `apply(table, keys, grads, header)` once for each non-empty step, in order.

    `keys` are unique and `grads` are summed and divided; both are the callback's to keep. Any
    thread may call `exchange`. Calls for one table take turns, and different tables do not wait
    for each other. `held_bytes` caps the chunks that one table holds for a step.
    """

    cdef object apply
    cdef size_t held_bytes
    cdef dict tables

    def __cinit__(self, apply, *, held_bytes=HELD_BYTES_DEFAULT):
        if not callable(apply):
            raise TypeError(f"apply must be a function, not {apply!r}")
        self.apply = apply
        self.held_bytes = _checks.integer("held_bytes", held_bytes, 1)
        self.tables = {}

    def exchange(self, table, payload):
        """Takes one version 1 payload, and returns the last committed step, or -1."""
        entry = self.tables.get(_checks.label("table", table))
        if entry is None:
            entry = self.tables.setdefault(table, LockedTable(table, self.apply, self.held_bytes))
        return entry.exchange(as_bytes(payload))
