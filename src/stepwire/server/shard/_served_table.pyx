"""One table of a shard: its steps, its store, and the requests that wait for it."""

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

cimport stepwire.coordinator.native as coordinator
from stepwire.coordinator._steps cimport Steps
from stepwire.server.shard._stopwatch cimport Stopwatch
from stepwire.store._store cimport Store

from stepwire.checkpoint._description import LiveTable
from stepwire.coordinator._events import Replaced
from stepwire.coordinator._opens import Opens
from stepwire.store._capabilities import Capability
from stepwire.wire._messages import Hashes, Lineage, Note, Report

# Only the loop's thread changes the list of tables, so it can read that without the GIL.
cdef extern from "Python.h" nogil:
    PyObject* Py_None
    Py_ssize_t PyList_GET_SIZE(PyObject* items)
    PyObject* PyList_GET_ITEM(PyObject* items, Py_ssize_t position)

cdef enum:
    # A table's id is random above these bits, so one from an earlier server finds nothing.
    POSITION_BITS = 20

TABLE_POSITION_BITS = POSITION_BITS


cdef class ServedTable:
    """Only the loop's thread uses a table. A session's requests all go to its lead table.

    The library's `Member.served_table` and a pull's `PullSection.served_table` point to this.
    `changed_since` lists the keys that have changed since a save, by that checkpoint's id.
    `waiting_opens` has functions, each of which is called once, when the session next changes.
    `saved_clock` is the clock at the last save or load.
    """

    def __init__(self, uint64_t id, Steps steps not None, settings, capabilities):
        self.id, self.steps, self.settings, self.dim = id, steps, settings, settings.dim
        cdef coordinator.Member* member = &steps.core.own
        member.id, member.served_table = id, <void*>self
        member.is_dense = settings.shape is not None
        member.can_skip = Capability.SKIP in capabilities
        member.can_undo = Capability.UNDO in capabilities
        self.can_reserve = Capability.RESERVE in capabilities
        self.opens, self.stopwatch, self.waiting_opens = Opens(steps), Stopwatch(), {}
        self.saved_clock, self.note = 0, Note()
        self.streaming.init(NULL)
        self.parked.init(NULL)

    def serve(self, Store store not None, table, str group, bint is_copy):
        """Goes on from this store, which has the rows that `table` describes."""
        if store is not self.store:
            self.store, self.changed_since = store, {}
        self.settings, self.group, self.lineage = table.settings, group, table.lineage
        self.is_doubted = False
        # Followers of different shards take each change at different times, and must go on serving.
        self.shown_lineage = Lineage(table.model) if is_copy else self.lineage
        self.mark = self.shown_lineage.mark
        self.steps.take(
            Replaced(table.clock, table.skipped, table.history, table.stamp, table.uneven)
        )

    @property
    def name(self):
        return self.steps.name

    @property
    def lead(self):
        """The table that keeps this one's live session, or this one if there is none."""
        cdef coordinator.Steps* lead = self.steps.core.own.lead
        return <ServedTable>lead.own.served_table if lead else self

    @property
    def is_waiting(self):
        """Whether a step has begun, or a reply waits for other ranks."""
        return not (self.steps.core.chunks.empty() and self.parked.alone())

    def describe(self):
        steps, repair, lineage = self.steps, self.steps.repair_state, self.lineage
        return LiveTable(
            steps.name, self.settings, steps.clock, self.store.rows, steps.skipped, False,
            lineage.model, repair.history, self.id, lineage.load, lineage.alters, repair.stamp,
            repair.uneven, repair.undo_session != 0,
        )

    def report(self):
        steps, repair = self.steps, self.steps.repair_state
        undone = Hashes(repair.undone_history, repair.undone_stamp) if repair.undo_session else None
        return Report(
            steps.name, self.shown_lineage, steps.clock, steps.skipped, repair.uneven,
            Hashes(repair.history, repair.stamp), undone, repair.epoch, repair.frozen,
            self.steps.core.own.lead != NULL,
        )

    def release_undo(self):
        """Frees the undo record, unless a repair or a save that is beginning may need it."""
        if not self.steps.undo_session and not self.steps.core.own.pauses:
            self.store.release_undo()


cdef class TablesById:
    """The low bits of a table's id are its position in `by_position`, where None is a vacancy."""

    def __init__(self):
        self.by_position = []

    def get(self, uint64_t id):
        cdef PyObject* table = self.find(id)
        return <object>table if table else None

    cdef PyObject* find(self, uint64_t id) noexcept nogil:
        cdef Py_ssize_t position = id & ((1 << POSITION_BITS) - 1)
        if position >= PyList_GET_SIZE(<PyObject*>self.by_position):
            return NULL
        cdef PyObject* table = PyList_GET_ITEM(<PyObject*>self.by_position, position)
        return table if table != Py_None and (<ServedTable>table).id == id else NULL
