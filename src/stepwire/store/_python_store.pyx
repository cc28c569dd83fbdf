"""The adapter for a store written in Python. It takes the GIL for each call."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from csrc.kernels cimport Step
from csrc.merge cimport Merge
from stepwire.store._store cimport Store
from stepwire.wire._codes cimport Code

import logging

import numpy as np

from stepwire.wire import _checks
from stepwire.wire._arrays import as_floats
from stepwire.wire._errors import error

log = logging.getLogger("stepwire")


# Arrays own their memory, so a store that keeps one by mistake cannot read a freed buffer.
cdef object copy_of(const uint64_t* keys, size_t count):
    array = np.empty(count, np.uint64)
    cdef uint64_t[::1] view = array
    memcpy(&view[0], keys, count * sizeof(uint64_t))
    return array


cdef class PythonStore(Store):
    cdef object store
    cdef str name
    cdef uint32_t dim

    def __cinit__(self, store, str name, settings):
        self.store, self.name, self.dim = store, name, settings.dim
        try:
            clock = store.open(name, settings.dim, settings.to_json())
            self.first_clock = _checks.integer("the clock that open() returns", clock, 0, 2**62)
        except BaseException as raised:
            raise error(Code.STORE_FAILED, self.explain("open", raised)) from None

    cdef str explain(self, str operation, raised):
        log.error("the store's %s() failed on table %r", operation, self.name, exc_info=raised)
        return f"the store's {operation}() failed on table {self.name!r}: {raised!r}"

    cdef Code pull(
        self, const uint64_t* keys, size_t count, bint initial, char* out
    ) noexcept nogil:
        return self.call_pull(keys, count, initial, out) if count else Code.OK

    cdef Code call_pull(
        self, const uint64_t* keys, size_t count, bint initial, char* out
    ) noexcept with gil:
        cdef const float[:, ::1] view
        try:
            rows = as_floats(self.store.pull(self.name, copy_of(keys, count), initial))
            if rows.shape != (count, self.dim):
                raise ValueError(f"it must return shape {(count, self.dim)}, not {rows.shape}")
            view = rows
        except BaseException as raised:
            self.failure = self.explain("pull", raised)
            return Code.STORE_FAILED
        memcpy(out, &view[0, 0], count * self.dim * sizeof(float))
        return Code.OK

    cdef Code apply(self, const Merge* merge, const Step* step) noexcept nogil:
        return self.call_apply(merge, step)

    cdef Code call_apply(self, const Merge* merge, const Step* step) noexcept with gil:
        cdef float[:, ::1] view
        try:
            view = grads = np.empty((merge.size(), self.dim), np.float32)
            merge.write_means(step.divisor, &view[0, 0])
            keys = copy_of(merge.keys(), merge.size())
            self.store.apply(self.name, keys, grads, step.clock, step.learning_rate)
        except BaseException as raised:
            self.failure = self.explain("apply", raised)
            return Code.APPLY_FAILED
        return Code.OK

    def close(self):
        self.store.close(self.name)
