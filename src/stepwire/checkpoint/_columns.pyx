"""Moves entries between a store and the parts of a checkpoint, and between parts.

Whatever touches a store is for the thread that owns the store's budget.
"""

cimport csrc.table as native
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport SIZE_MAX, int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from csrc.base cimport Budget
from csrc.shard cimport collect_rows, partition
from stepwire.store._native cimport NativeStore
from stepwire.wire._codes cimport Code

import numpy as np

from stepwire.checkpoint._part import Layout, Part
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


def undo_parts(NativeStore store not None):
    """What the store's last step found, with the keys that it created as deleted ones."""
    cdef native.UndoRecord* record = &store.table.undo_record()
    cdef native.Part columns
    layout, parts = Layout.of(store.settings), []
    cdef size_t first = 0, end, at_once = layout.entries_per_part()
    if not record.complete():
        raise MemoryError
    while first < record.size():
        end = min(first + at_once, record.size())
        record.count(first, end, &columns)
        if columns.rows + columns.counters + columns.deletions:
            parts.append(blank_part(layout, columns.rows, columns.counters, columns.deletions))
            record.copy(first, end, columns_of(parts[len(parts) - 1]))
        first = end
    return parts


def restore_undo(NativeStore store not None, part):
    """Gives a restored store one of the undo_parts() that it had."""
    part.check_fits(store.settings, store.first_clock)
    if not store.table.restore_undo(columns_of(part)):
        raise MemoryError


def restore(NativeStore store not None, part, bint mostly_known=False):
    """Adds a part to a store that has had no step since it was opened at the checkpoint's clock.

    After an error the store is of no use.
    """
    part.check_fits(store.settings, store.first_clock)
    cdef native.Part columns = columns_of(part)
    cdef bint fitted
    with nogil:
        fitted = store.table.restore(columns, mostly_known)
    if not fitted:
        if store.storage.shared.budget.recovering:
            store.storage.check_recovered()
        raise error(Code.OUT_OF_MEMORY, f"cannot load the rows: {store.explain_shortage()}")


def catch_up(NativeStore store not None, int64_t steps, list parts):
    """Takes a copy of a table to where it is after so many steps, given what has changed.

    The table cannot be left half-way, so it may pass the server's limits. Check them first.
    """
    cdef Budget* budget = &store.storage.shared.budget
    total_limit, budget.total_limit = budget.total_limit, SIZE_MAX
    try:
        take_delta(store, steps, parts)
    finally:
        budget.total_limit = total_limit


cdef take_delta(NativeStore store, int64_t steps, list parts):
    cdef size_t arrivals = sum([len(part.keys) for part in parts])
    cdef bint has_caught_up
    with nogil:
        has_caught_up = store.table.catch_up(steps, arrivals)
    if not has_caught_up:
        raise MemoryError
    store.first_clock = steps
    for part in parts:
        restore(store, part, True)


def digest(part):
    """Two 64-bit sums, which add up over a table's parts."""
    cdef native.Part columns = columns_of(part)
    cdef native.Digest sums
    with nogil:
        sums.add_part(columns)
    return sums.high, sums.low


def part_with(layout, **columns):
    """A part with copies of these columns. The others must come out empty."""
    sizes = [len(columns.get(name, ())) for name in ("keys", "counter_keys", "deleted")]
    made = blank_part(layout, sizes[0], sizes[1], sizes[2])
    for name, given in columns.items():
        target = getattr(made, name)
        source = np.ascontiguousarray(np.broadcast_to(given, target.shape), target.dtype)
        memcpy(address(target), address(source), source.nbytes)
    return made


def weights_of(part):
    """The same part without slots. A counter becomes a deleted key, since it has no row."""
    return part_with(
        part.layout.for_weights(), keys=part.keys, values=part.values, touched=part.touched,
        deleted=np.concatenate([part.deleted, part.counter_keys]),
    )


def fingerprints(part):
    """The keys of a part's entries, and what Snapshot.compare() needs to know of each."""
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
    cdef char* packed = address(target)
    with nogil:
        collect_rows(rows, &places[0], places.shape[0], words, packed)
