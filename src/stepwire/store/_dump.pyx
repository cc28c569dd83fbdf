"""Moves entries between a native table and the parts of a checkpoint, and between parts."""

cimport csrc.table as native
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from csrc.shard cimport collect_rows, partition
from stepwire.store._native cimport NativeStore
from stepwire.wire._codes cimport Code

import numpy as np

from stepwire.store._part import Layout, Part
from stepwire.wire._errors import error


cdef object blank_part(layout, size_t rows, size_t counters, size_t deletions):
    """A part with unset columns. Its maker fills them before anyone else sees its bytes."""
    cdef bytes header
    header, size = layout.header(rows, counters, deletions)
    cdef bytes data = PyBytes_FromStringAndSize(NULL, size)
    memcpy(PyBytes_AS_STRING(data), PyBytes_AS_STRING(header), len(header))
    return Part(layout, data)


cdef char* address(column) except? NULL:
    return <char*><uintptr_t>column.ctypes.data


cdef native.Part columns_of(part) except *:
    cdef native.Part columns
    columns.dim, columns.slot_floats = part.layout.dim, part.layout.slot_floats
    columns.rows, columns.counters = len(part.keys), len(part.counter_keys)
    columns.deletions = len(part.deleted)
    columns.keys = <uint64_t*>address(part.keys)
    columns.values = <float*>address(part.values)
    columns.slots = <float*>address(part.slots)
    columns.counter_keys = <uint64_t*>address(part.counter_keys)
    columns.counts = <uint32_t*>address(part.counts)
    columns.deleted = <uint64_t*>address(part.deleted)
    columns.touched = columns.counter_touched = NULL
    if part.layout.evicts:
        columns.touched = <int64_t*>address(part.touched)
        columns.counter_touched = <int64_t*>address(part.counter_touched)
    return columns


cdef class Dump:
    """Iterates once over a table's parts, on any one thread, while nothing changes the table."""

    cdef native.Dump* dump
    cdef NativeStore store
    cdef object layout, version

    def __cinit__(self, NativeStore store not None):
        self.store = store
        self.layout = Layout.of(store.settings)
        self.version = store.version
        self.dump = new native.Dump(store.table[0])

    def __dealloc__(self):
        del self.dump

    cdef check_unchanged(self):
        if self.store.version != self.version:
            raise error(Code.TABLE_CHANGED, "the table changed while it was being saved")

    def compare(self, const uint64_t[::1] keys, const uint64_t[::1] fingerprints):
        """Makes it a delta. First give it all of the base, then of each later delta in turn."""
        cdef bint fitted
        if keys.shape[0] != fingerprints.shape[0]:
            raise ValueError("each key needs a fingerprint")
        self.check_unchanged()
        with nogil:
            fitted = self.dump.compare(&keys[0], &fingerprints[0], keys.shape[0])
        if not fitted:
            raise MemoryError

    def __iter__(self):
        return self

    def __next__(self):
        cdef native.Part columns
        cdef size_t entries = self.layout.entries_per_part()
        cdef bint fitted
        self.check_unchanged()
        with nogil:
            fitted = self.dump.select(entries, &columns)
        if not fitted:
            raise MemoryError
        if columns.rows + columns.counters + columns.deletions == 0:
            raise StopIteration
        part = blank_part(self.layout, columns.rows, columns.counters, columns.deletions)
        columns = columns_of(part)
        with nogil:
            self.dump.copy(columns)
        return part


def restore(NativeStore store not None, part):
    """Adds a part to a store that has had no step since it was opened at the checkpoint's clock.

    It is for the thread that owns the store's budget. After an error the store is of no use.
    """
    if part.layout != Layout.of(store.settings):
        raise ValueError(f"the part has {part.layout}, which is not the table's")
    for touched in (part.touched, part.counter_touched):
        if len(touched) and not 0 <= touched.min() <= touched.max() <= store.first_clock:
            raise error(
                Code.BAD_CHECKPOINT,
                f"a part has entries that were touched outside steps 0 to {store.first_clock}",
            )
    needed = getattr(store.settings.admission, "n", 1)
    if len(part.counts) and not 0 < part.counts.min() <= part.counts.max() < needed:
        raise error(
            Code.BAD_CHECKPOINT, f"a part has admission counts outside 1 to {needed - 1}"
        )
    cdef native.Part columns = columns_of(part)
    cdef bint fitted
    with nogil:
        fitted = store.table.restore(columns)
    if not fitted:
        raise error(
            Code.OUT_OF_MEMORY,
            f"cannot load, which needs room beside the old rows: {store.explain_shortage()}",
        )


def fingerprints(part):
    """The keys of a part's entries, and what Dump.compare() needs to know of each."""
    keys = np.concatenate([part.keys, part.counter_keys, part.deleted])
    prints = np.empty_like(keys)
    cdef native.Part columns = columns_of(part)
    cdef uint64_t* out = <uint64_t*>address(prints)
    with nogil:
        native.fingerprint(columns, out)
    return keys, prints


def by_shard(const uint64_t[::1] keys, uint32_t shards, bint by_hash):
    """For each shard, the positions of its keys."""
    positions, starts = np.empty(keys.shape[0], np.uint32), np.empty(shards + 1, np.uintp)
    cdef uint64_t[::1] grouped = np.empty(keys.shape[0], np.uint64)
    cdef uint32_t[::1] places = positions
    cdef size_t[::1] bounds = starts
    with nogil:
        partition(&keys[0], keys.shape[0], shards, by_hash, &grouped[0], &places[0], &bounds[0])
    return np.split(positions, starts[1:shards])


def take(part, rows, counters, deletions):
    """A part with the entries at these positions, each of which is given at most once."""
    if (len(rows), len(counters), len(deletions)) == part.sizes:
        return part
    taken = blank_part(part.layout, len(rows), len(counters), len(deletions))
    for names, positions in (
        (("keys", "values", "slots", "touched"), rows),
        (("counter_keys", "counts", "counter_touched"), counters),
        (("deleted",), deletions),
    ):
        for name in names:
            collect(getattr(part, name), positions, getattr(taken, name))
    return taken


cdef collect(source, positions, target):
    if not target.size:
        return
    if positions.max() >= len(source):
        raise IndexError("a position is outside the part")
    cdef const uint32_t[::1] places = positions
    cdef uint32_t words = target.nbytes // len(target) // 4
    cdef char* rows = address(source)
    cdef char* share = address(target)
    with nogil:
        collect_rows(rows, &places[0], places.shape[0], words, share)
