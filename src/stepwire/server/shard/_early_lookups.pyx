"""Finds the rows of held chunks while their step waits for other ranks.

The loop does this only when it is idle. A whole step looks up just its unique keys, on all threads,
so doing it as each chunk is read would slow ranks that arrive together.
"""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from csrc.base cimport Profile, span
from csrc.table cimport Table, TablePull, locate_early
from stepwire.coordinator._steps cimport Workspace
from stepwire.coordinator.native cimport EarlyChunk, take_early
from stepwire.server.net._loop cimport IdleWork
from stepwire.server.shard._pulls cimport TABLES_AT_ONCE
from stepwire.server.shard._served_table cimport ServedTable


cdef class EarlyLookups(IdleWork):
    cdef Workspace workspace

    def __init__(self, Workspace workspace not None):
        self.workspace = workspace

    cdef bint do_some(self) noexcept nogil:
        cdef Profile* profile = &self.workspace.shared.threads.profile
        cdef int64_t before = profile.finding
        cdef EarlyChunk chunk
        while take_early(&self.workspace.shared, &chunk):
            if look_up(&chunk):
                profile.busy += profile.finding - before
                return True
        return False


cdef bint look_up(const EarlyChunk* chunk) noexcept nogil:
    cdef TablePull parts[TABLES_AT_ONCE]
    cdef const uint64_t* keys = chunk.keys
    cdef PyObject* served
    cdef Table* table
    cdef size_t n, count = 0
    cdef bint has_worked = False
    for n in range(chunk.sections.size()):
        served = <PyObject*>chunk.tables[chunk.sections[n].table].served_table
        if not (<ServedTable>served).can_reserve:
            return False
        table = (<ServedTable>served).store.table
        parts[count] = TablePull(table, keys, chunk.sections[n].rows, NULL, NULL)
        keys += chunk.sections[n].rows
        count += 1
        if count == TABLES_AT_ONCE or n + 1 == chunk.sections.size():
            has_worked |= locate_early(span[TablePull](parts, count))
            count = 0
    return has_worked
