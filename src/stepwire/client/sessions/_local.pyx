"""The server's merge and table, for a rank that sums or trains in its own process.

Keys are flat, with a row of floats for each. One thread uses an object at a time.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from csrc.kernels cimport Step, peak_of
from csrc.merge cimport Merge, MergeResult, Rows, keep_distinct, search_words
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


def distinct(keys):
    """The distinct keys, in order of first appearance."""
    kept = np.array(keys, np.uint64)
    cdef uint64_t[::1] view = kept
    cdef size_t count = view.shape[0]
    cdef uint32_t[::1] room = np.empty(count + search_words(count), np.uint32)
    with nogil:
        count = keep_distinct(&view[0], count, &room[0], &room[count])
    return kept[:count]


cdef class Merger:
    cdef Merge merge
    cdef Rows rows

    cdef run(self, const uint64_t[::1] keys, float[:, ::1] grads):
        cdef MergeResult result
        self.rows.keys, self.rows.grads, self.rows.count = &keys[0], &grads[0, 0], keys.shape[0]
        with nogil:
            self.rows.peak = peak_of(self.rows.grads, keys.shape[0] * grads.shape[1])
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


cdef class LocalRows(Merger):
    """A native store, whose clock `steps` counts the steps that have trained it."""

    cdef public Store store
    cdef readonly int64_t steps
    cdef uint32_t dim

    def __init__(self, Store store not None, uint32_t dim):
        self.store, self.dim = store, dim

    cpdef object locate(self, const uint64_t[::1] keys):
        """Each key's place, which is below the count of rows if none was ever deleted."""
        places = np.empty(keys.shape[0], np.uint32)
        cdef uint32_t[::1] view = places
        with nogil:
            self.store.table.locate(&keys[0], keys.shape[0], &view[0])
        return places

    def lacks(self, keys):
        return self.locate(keys) == kAbsent

    def read(self, const uint64_t[::1] keys, out=None, located=None):
        if out is None:
            out = np.empty((keys.shape[0], self.dim), np.float32)
        cdef uint32_t[::1] places = self.locate(keys) if located is None else located
        cdef float[:, ::1] view = out
        with nogil:
            self.store.table.gather(&keys[0], &places[0], keys.shape[0], True, <char*>&view[0, 0])
        return out

    cdef apply(self, keys, grads, Step step):
        cdef Code code
        self.run(keys, grads)
        with nogil:
            code = self.store.apply(&self.merge, &step)
        if code == Code.NOT_FINITE:
            raise OverflowError(self.store.failure)
        if code != Code.OK:
            raise MemoryError("there is no memory for more local rows; lower Geo's max_rows")


cdef class LocalSteps:
    """Counts a rank's steps on its local rows. Being compiled, a step is safe from Ctrl-C."""

    cdef readonly int64_t count

    def train(self, list batches):
        """Runs the optimizers for one step of `(name, rows, keys, grads, rate)`. Overwrites grads.

        A row that would not stay finite is an OverflowError with the table's name and the cause.
        """
        cdef LocalRows rows
        for name, rows, keys, grads, rate in batches:
            try:
                rows.apply(keys, grads, Step(rows.steps, rate, 1, False, False, False))
            except OverflowError as cause:
                raise OverflowError(name, str(cause)) from None
            rows.steps += 1
        self.count += 1
