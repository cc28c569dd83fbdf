"""The two journals' ways with a step, which comes without the GIL."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint64_t

from csrc.base cimport span
from csrc.table cimport TableChange, write_step_beside
from stepwire.coordinator.native cimport MergedStep, Mode, TableStep
from stepwire.log._writer cimport LogWriter
from stepwire.server.shard._journal cimport Journal

from stepwire.log._changes import Created, Dropped, LoadEnded
from stepwire.wire._messages import encode

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    pthread_t pthread_self()

cdef enum:
    # A shorter record gains more by sharing the loop's sync with other steps than by an early one.
    OWN_SYNC_BYTES = 256 << 10


cdef class LogJournal(Journal):
    """Appends to the write-ahead log. If an append fails, the writer halts the server.

    It calls `on_new_tables` once the record that makes a table is in the log.
    """

    cdef LogWriter writer
    cdef object on_failure, on_new_tables
    cdef const MergedStep* step  # The step that is being appended.
    cdef pthread_t loop_thread

    def __init__(self, LogWriter writer not None, on_failure, on_new_tables):
        self.writer, self.on_failure, self.on_new_tables = writer, on_failure, on_new_tables
        self.keeps_events = self.keeps_sums = True

    def record(self, change, bytes data):
        if isinstance(change, (Dropped, LoadEnded)):
            self.writer.full_bytes = 0  # The tables may shrink, so a compaction may be due.
        self.writer.append_note(encode(change), data)
        if isinstance(change, Created) or isinstance(change, LoadEnded) and change.tables:
            self.on_new_tables()

    def record_failure(self, cause):
        # A later record, such as the end of a load's transfer, would assume the tables as they are.
        self.writer.abandon()
        self.on_failure(cause)

    cdef void record_confirmation(self, uint64_t lead_id, int64_t step) noexcept nogil:
        self.writer.append_confirmation(lead_id, step)

    cdef void record_and_write(
        self, const MergedStep& step, span[TableChange] changes
    ) noexcept nogil:
        # A reserved step must be written. After a failed append the loop halts, so nobody sees it.
        self.step, self.loop_thread = &step, pthread_self()
        write_step_beside(changes, append_step, <void*>self)
        self.writer.check()

    cdef void append_step(self) noexcept nogil:
        cdef uint64_t before = self.writer.appender.size()
        self.writer.append_step(self.step)
        # A helper syncs while the loop writes the rows. The loop itself syncs after it has.
        if self.writer.appender.size() - before >= OWN_SYNC_BYTES:
            if pthread_self() != self.loop_thread:
                self.writer.appender.sync()


cdef void append_step(void* log_journal) noexcept nogil:
    (<LogJournal>log_journal).append_step()


cdef class StoreJournal(Journal):
    """The base for a plug-in store that keeps its own rows and clocks.

    A clock counts synchronous steps well enough, but does not say whose the other kinds were. So
    those alone go to record_async_step().
    """

    def __cinit__(self):
        self.keeps_events = True

    def record_async_step(self, lead_id, step, others):
        """`step` is its session, its rank, and that rank's number for it. Returns success.

        `others` has the id, clock, learning rate, keys and sums of each table after the lead.
        """
        raise NotImplementedError

    cdef bint record_step(self, const MergedStep& step) noexcept nogil:
        return step.mode == Mode.kRaw or step.mode == Mode.kSync or call_python(self, step)


cdef bint call_python(StoreJournal journal, const MergedStep& step) noexcept with gil:
    named = step.header.session, step.header.rank, step.header.step
    cdef size_t n
    others = [part_of(&step.tables[n]) for n in range(1, step.tables.size())]
    return journal.record_async_step(step.lead.id, named, others)


cdef tuple part_of(const TableStep* part):
    cdef size_t rows = part.merged.size()
    keys = PyBytes_FromStringAndSize(<const char*>part.merged.keys(), rows * sizeof(uint64_t))
    sums = PyBytes_FromStringAndSize(NULL, rows * part.table.dim * sizeof(float))
    part.merged.write_means(1, <float*>PyBytes_AS_STRING(sums))
    return part.table.id, part.table.clock, part.learning_rate, keys, sums
