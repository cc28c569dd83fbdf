"""Reads a native table as it was at one moment, while it goes on changing.

Only the thread that owns the store may use this module. Close each object there, or the collector
might do so on another.
"""

cimport csrc.table as native
cimport cython
from libc.stdint cimport uint64_t

from stepwire.checkpoint._columns cimport blank_part, columns_of
from stepwire.store._native cimport NativeStore
from stepwire.wire._codes cimport Code

from stepwire.checkpoint._part import Layout
from stepwire.wire._errors import error


@cython.no_gc_clear
cdef class ChangedKeys:
    """The keys that change from now on. The list is lost beyond that `fraction` of the entries."""

    cdef native.ChangedKeys* changes
    cdef object storage  # The storage has the counts of memory.

    def __cinit__(self, NativeStore store not None, double fraction):
        self.storage = store.storage
        self.changes = new native.ChangedKeys(store.table, fraction)

    def __dealloc__(self):
        del self.changes

    @property
    def is_lost(self):
        return self.changes.is_lost()

    @property
    def is_empty(self):
        return self.changes.is_empty()

    def report_next_change(self):
        """The table's next change sets the storage's flag `wants_attention`."""
        self.changes.reports_next_change = True

    def add_last_step(self):
        self.changes.add_last_step()

    def close(self):
        self.changes.lose_track()


@cython.no_gc_clear
cdef class Snapshot:
    """With `since`, a snapshot is a delta of those keys. `empties` starts that list afresh."""

    cdef native.Snapshot* snapshot
    cdef NativeStore store
    cdef ChangedKeys emptied
    cdef object layout
    cdef uint64_t version

    def __cinit__(
        self, NativeStore store not None, bint weights_only=False, ChangedKeys since=None,
        bint empties=False,
    ):
        layout = Layout.of(store.settings)
        self.store, self.version = store, store.table.version()
        self.layout = layout.for_weights() if weights_only else layout
        self.emptied = since if empties else None
        cdef native.ChangedKeys* listed = NULL
        if since is not None:
            listed = since.changes
        self.snapshot = new native.Snapshot(store.table, weights_only, listed, empties)
        store.snapshots += 1

    def __dealloc__(self):
        self.release()

    @property
    def rows(self):
        """The rows of the whole table."""
        return self.checked().rows()

    @property
    def pre_image_bytes(self):
        return self.snapshot.pre_image_bytes() if self.snapshot else 0

    @property
    def is_finished(self):
        return not self.snapshot

    @property
    def keeps_old_rows(self):
        return self.snapshot != NULL and self.store.is_discarded

    def rewind(self):
        """Has the table as it was before its last step, which must be undoable."""
        if self.store.table.version() != self.version:
            raise error(Code.INTERRUPTED, "a table was changed as the save began; try again")
        self.checked().rewind()

    def compare(self, const uint64_t[::1] keys, const uint64_t[::1] fingerprints):
        """Makes the snapshot a delta. Give all of the base, then of each later delta in turn."""
        cdef native.Snapshot* snapshot = self.checked()
        if keys.shape[0] != fingerprints.shape[0]:
            raise ValueError("each key needs a fingerprint")
        with nogil:
            snapshot.compare(&keys[0], &fingerprints[0], keys.shape[0])

    def read(self):
        """The next part, or None if this turn has found nothing. The last part closes it."""
        cdef native.Snapshot* snapshot = self.checked()
        cdef native.Part columns
        cdef size_t entries = self.layout.entries_per_part()
        with nogil:
            snapshot.select(entries, &columns)
        self.checked()
        part = None
        if columns.rows + columns.counters + columns.deletions:
            part = blank_part(self.layout, columns.rows, columns.counters, columns.deletions)
            columns = columns_of(part)
            with nogil:
                snapshot.copy(columns)
        if snapshot.is_finished():
            if self.emptied is not None:
                snapshot.recycle(self.emptied.changes)
            self.close()
        return part

    def close(self):
        if self.release() and self.store.is_discarded:
            self.store.discard()

    cdef bint release(self) noexcept:
        if not self.snapshot:
            return False
        del self.snapshot
        self.snapshot = NULL
        self.store.snapshots -= 1
        return True

    cdef native.Snapshot* checked(self) except NULL:
        if not self.snapshot:
            raise error(Code.BAD_REQUEST, "this table has been read to its end")
        if self.snapshot.has_failed():
            raise MemoryError
        return self.snapshot
