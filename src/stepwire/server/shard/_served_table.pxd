from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t

from csrc.base cimport Node
from stepwire.coordinator._steps cimport Steps
from stepwire.server.shard._stopwatch cimport Stopwatch
from stepwire.store._store cimport Store


cdef class ServedTable:
    cdef readonly uint64_t id
    cdef readonly Steps steps
    cdef readonly Store store
    cdef readonly object settings  # A TableSettings.
    cdef readonly str group
    cdef readonly object lineage  # A Lineage.
    cdef readonly object shown_lineage  # The Lineage that clients compare with other shards'.
    cdef public bint is_doubted
    cdef public object saved_clock
    cdef public object note  # A Note.
    cdef readonly object opens  # An Opens.
    cdef readonly Stopwatch stopwatch
    cdef readonly dict changed_since, waiting_opens
    cdef uint32_t dim
    cdef uint64_t mark  # The mark of `shown_lineage`.
    cdef bint can_reserve  # If so, `store.table` can join a pass over several tables.
    cdef Node streaming  # The sections of pulls that have yet to read the table.
    cdef Node parked  # The requests of the table's session that wait for other ranks.
    cdef uint64_t reviewed_changes


cdef class TablesById:
    cdef readonly list by_position

    cdef PyObject* find(self, uint64_t id) noexcept nogil
