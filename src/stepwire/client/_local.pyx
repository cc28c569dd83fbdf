"""The server's merge and table, for a rank that sums or trains in its own process.

Keys are flat, with a row of floats for each. One thread uses an object at a time.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from csrc.kernels cimport Step
from csrc.merge cimport Merge, MergeResult, Rows
from stepwire.store._store cimport Store
from stepwire.wire._codes cimport Code

import numpy as np

from stepwire.wire._errors import error

cdef extern from "table/table.hpp" nogil:
    """
    static stepwire::MergeResult merge_one(stepwire::Merge* merge, const stepwire::Rows* rows,
                                           uint32_t dim) {
      return merge->run({rows, 1}, dim);
    }
    """
    const uint32_t kAbsent "stepwire::Entries::kAbsent"
    MergeResult merge_one(Merge* merge, const Rows* rows, uint32_t dim) noexcept


cdef class Summer:
    cdef Merge merge
    cdef Rows rows

    cdef run(self, const uint64_t[::1] keys, float[:, ::1] grads):
        cdef MergeResult result
        self.rows.keys, self.rows.grads, self.rows.count = &keys[0], &grads[0, 0], keys.shape[0]
        with nogil:
            result = merge_one(&self.merge, &self.rows, grads.shape[1])
        if result == MergeResult.kNoMemory:
            raise MemoryError
        if result == MergeResult.kOverflow:
            raise error(
                Code.NOT_FINITE,
                f"the gradients of key {self.merge.overflowed_key()} add up to more than float32 "
                "can hold, so no row was changed; clip or scale them",
            )

    def sum(self, keys, grads):
        """The unique keys and their sums, as a server would make them. Overwrites `grads`."""
        self.run(keys, grads)
        unique = np.empty(self.merge.size(), np.uint64)
        sums = np.empty((self.merge.size(), grads.shape[1]), np.float32)
        cdef uint64_t[::1] key_view = unique
        cdef float[:, ::1] sum_view = sums
        with nogil:
            if self.merge.size():
                memcpy(&key_view[0], self.merge.keys(), self.merge.size() * sizeof(uint64_t))
                self.merge.write_means(1, &sum_view[0, 0])
        return unique, sums


cdef class LocalRows(Summer):
    """A native store, whose clock `steps` counts the calls of train()."""

    cdef public Store store
    cdef readonly int64_t steps
    cdef uint32_t dim

    def __init__(self, Store store not None, uint32_t dim):
        self.store, self.dim = store, dim

    cdef object locate(self, const uint64_t[::1] keys):
        places = np.empty(keys.shape[0], np.uint32)
        cdef uint32_t[::1] view = places
        with nogil:
            self.store.locate(&keys[0], keys.shape[0], False, &view[0])
        return places

    def lacks(self, keys):
        return self.locate(keys) == kAbsent

    def read(self, const uint64_t[::1] keys, out=None):
        if out is None:
            out = np.empty((keys.shape[0], self.dim), np.float32)
        cdef uint32_t[::1] places = self.locate(keys)
        cdef float[:, ::1] view = out
        with nogil:
            self.store.gather(&keys[0], &places[0], keys.shape[0], True, <char*>&view[0, 0])
        return out

    def train(self, keys, grads, float rate):
        """Runs the optimizer for one step. Overwrites `grads`."""
        self.apply(keys, grads, Step(self.steps, rate, 1, False))
        self.steps += 1

    def add(self, keys, changes):
        """Adds to the weights, and leaves the optimizer's moments alone."""
        self.apply(keys, changes, Step(self.steps, 0, 1, True))

    cdef apply(self, keys, grads, Step step):
        cdef Code code
        self.run(keys, grads)
        with nogil:
            code = self.store.apply(&self.merge, &step)
        if code != Code.OK:
            raise MemoryError("there is no memory for more local rows; lower Geo's max_rows")
