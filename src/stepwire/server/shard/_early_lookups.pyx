"""Finds the rows of held chunks while their step waits for other ranks.

The loop does this only when it is idle. A whole step looks up just its unique keys, on all threads,
so doing it as each chunk is read would slow ranks that arrive together.
"""

from libc.stdint cimport uint64_t

from csrc.base cimport span
from csrc.table cimport Table, TablePull, locate_early
from stepwire.coordinator.native cimport EarlyChunk, Workspace, take_early
from stepwire.server.shard._pulls cimport TABLES_AT_ONCE, ServedRows


cdef bint look_up_next(Workspace* workspace) noexcept nogil:
    """Stops after one chunk that needed it, since a request may have come. False if none did."""
    cdef EarlyChunk chunk
    while take_early(workspace, &chunk):
        if look_up(&chunk):
            return True
    return False


cdef bint look_up(const EarlyChunk* chunk) noexcept nogil:
    cdef TablePull parts[TABLES_AT_ONCE]
    cdef const uint64_t* keys = chunk.keys
    cdef Table* table
    cdef size_t n, count = 0
    cdef bint has_worked = False
    for n in range(chunk.sections.size()):
        table = (<ServedRows>chunk.tables[chunk.sections[n].table].store).store.table
        if not table:
            return False
        parts[count] = TablePull(table, keys, chunk.sections[n].rows, NULL, NULL)
        keys += chunk.sections[n].rows
        count += 1
        if count == TABLES_AT_ONCE or n + 1 == chunk.sections.size():
            has_worked |= locate_early(span[TablePull](parts, count))
            count = 0
    return has_worked
