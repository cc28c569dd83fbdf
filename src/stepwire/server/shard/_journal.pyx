"""The one way by which every change reaches the disk.

A change to rows is checked, its memory is reserved, and it is recorded here before anybody sees it.
So the log has no change that was refused, and lacks none that was seen. Tables and sessions
have nothing to reserve, and their changes are recorded before any reply can go out.
"""

from libc.stdint cimport uint64_t

from csrc.base cimport span
from csrc.table cimport TableChange, write_step, write_step_beside
from stepwire.coordinator.native cimport MergedStep, Mode, TableStep
from stepwire.log._writer cimport SKIPPED, UNDOABLE, LoggedStep, LoggedTable, LogWriter

from stepwire.wire._messages import encode


cdef class Journal:
    """This one keeps nothing. It serves a server with no data directory, and one that recovers."""

    keeps = False

    def record(self, note, bytes data=b""):
        """Records any change other than a step."""

    cdef bint record_step(self, const MergedStep& step) noexcept nogil:
        """For a plug-in store. False if the step must not be written."""
        return True

    cdef void record_and_write(
        self, const MergedStep& step, span[TableChange] changes
    ) noexcept nogil:
        """For a step that native tables have reserved."""
        write_step(changes)


cdef class LogJournal(Journal):
    """Appends to the write-ahead log. If that fails, its writer halts the server."""

    cdef LogWriter writer
    cdef const MergedStep* step  # It is being appended.

    keeps = True

    def __init__(self, LogWriter writer not None):
        self.writer, self.logs_steps = writer, True

    def record(self, note, bytes data=b""):
        self.writer.append_note(encode(note), data)

    cdef void record_and_write(
        self, const MergedStep& step, span[TableChange] changes
    ) noexcept nogil:
        # A reserved step must be written. After a failed append the loop halts, so nobody sees it.
        self.step = &step
        write_step_beside(changes, append_step, <void*>self)
        self.writer.check()

    cdef void append_step(self) noexcept nogil:
        """It may run on a helper thread."""
        cdef const MergedStep* step = self.step
        cdef size_t n, count = step.tables.size(), rows = 0, floats = 0
        cdef LoggedStep logged = LoggedStep(
            step.lead.id, step.header.session, step.header.step, step.stamp, step.header.rank,
            step.header.divisor, step.mode == Mode.kGeo, count,
        )
        cdef LoggedTable table
        for n in range(count):
            rows += step.tables[n].merged.size()
            floats += step.tables[n].merged.size() * step.tables[n].table.dim
        self.writer.begin_step(&logged, rows, floats)
        for n in range(count):
            table = describe(&step.tables[n])
            self.writer.appender.add(&table, sizeof(table))
        for n in range(count):
            rows = step.tables[n].merged.size()
            self.writer.appender.add(step.tables[n].merged.keys(), rows * sizeof(uint64_t))
        for n in range(count):
            self.writer.appender.add_sums(step.tables[n].merged)
        self.writer.appender.end()


cdef void append_step(void* journal) noexcept nogil:
    (<LogJournal>journal).append_step()


cdef inline LoggedTable describe(const TableStep* part) noexcept nogil:
    return LoggedTable(
        part.table.id, part.table.clock, part.merged.size(), part.table.dim, part.learning_rate,
        SKIPPED * part.is_skipped | UNDOABLE * part.is_undoable,
    )


cdef class StoreJournal(Journal):
    """The base for a plug-in store that keeps its own rows and clocks.

    A clock counts synchronous steps well enough, but does not say whose the other kinds were. So
    those alone go to record_async_step().
    """

    keeps = True

    def record_async_step(self, table, step):
        """`step` is its session, its rank, and that rank's number for it. Returns success."""
        raise NotImplementedError

    cdef bint record_step(self, const MergedStep& step) noexcept nogil:
        return step.mode == Mode.kRaw or step.mode == Mode.kSync or call_python(self, step)


cdef bint call_python(StoreJournal journal, const MergedStep& step) noexcept with gil:
    named = step.header.session, step.header.rank, step.header.step
    return journal.record_async_step(step.lead.id, named)
