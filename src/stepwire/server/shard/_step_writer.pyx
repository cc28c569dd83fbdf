"""Reserves a merged step in every table, journals it and writes it, be it new or replayed."""

from libc.stdint cimport int64_t, uint64_t
from libcpp.string cimport string

from csrc.base cimport Array, span
from csrc.kernels cimport Step
from csrc.table cimport StepResult, TableChange, reserve_step
from stepwire.coordinator._steps cimport StepSink
from stepwire.coordinator.native cimport MergedStep, Mode, TableStep, in_table
from stepwire.server.shard._journal cimport Journal
from stepwire.server.shard._pulls cimport finish_pulls
from stepwire.server.shard._served_table cimport ServedTable
from stepwire.wire._codes cimport Code


cdef class StepWriter(StepSink):
    """The sink of all a shard's tables. It is `Shard.apply` for steps, without the GIL."""

    cdef public Journal journal
    cdef object on_event
    cdef Array[TableChange] changes

    def __init__(self, on_event):
        self.journal, self.on_event = Journal(), on_event

    def happened(self, lead_id, event):
        self.on_event(lead_id, event)

    cdef bint hears_every_event(self) noexcept nogil:
        return self.journal.keeps_events

    cdef void confirmed(self, uint64_t lead_id, int64_t step) noexcept nogil:
        self.journal.record_confirmation(lead_id, step)

    cdef int apply(self, const MergedStep& step, string* cause) noexcept nogil:
        cdef size_t n
        # A pull uses the arrays in which a reserved step waits, so all are finished first.
        for n in range(step.tables.size()):
            if not step.tables[n].is_skipped:
                finish_pulls(<ServedTable>step.tables[n].table.served_table)
        if (<ServedTable>step.lead.served_table).can_reserve:
            return <int>self.reserve_and_write(step, cause)
        return <int>self.write_in_turn(step, cause)

    cdef Code reserve_and_write(self, const MergedStep& step, string* cause) noexcept nogil:
        cdef size_t n, count = 0, refuser = 0
        cdef TableStep* part
        if not self.changes.reserve(step.tables.size()):
            cause.assign(b"there is not enough memory for it, so no row was changed")
            return Code.OUT_OF_MEMORY
        for n in range(step.tables.size()):
            part = &step.tables[n]
            if not part.is_skipped:
                self.changes.data()[count] = TableChange(
                    (<ServedTable>part.table.served_table).store.table, &part.merged,
                    settings_of(step, part),
                )
                count += 1
        cdef span[TableChange] changes = span[TableChange](self.changes.data(), count)
        cdef StepResult result = reserve_step(changes, &refuser, self.journal.keeps_sums)
        if result == StepResult.kReserved:
            self.journal.record_and_write(step, changes)
            return Code.OK
        part = &step.tables[0]
        while &part.merged != self.changes.data()[refuser].merged:
            part += 1
        cdef Code code = (<ServedTable>part.table.served_table).store.refuse_step(result)
        explain(part, cause)
        return code

    cdef Code write_in_turn(self, const MergedStep& step, string* cause) noexcept nogil:
        """With stores that cannot reserve, a failure leaves the step in the earlier tables."""
        cdef size_t n
        cdef TableStep* part
        cdef Step settings
        cdef Code code
        if not self.journal.record_step(step):
            cause.assign(b"the server could not record it")
            return Code.APPLY_FAILED
        for n in range(step.tables.size()):
            part = &step.tables[n]
            settings = settings_of(step, part)
            code = (<ServedTable>part.table.served_table).store.apply(&part.merged, &settings)
            if code != Code.OK:
                explain(part, cause)
                return code
            part.is_written = True
        return Code.OK


cdef inline Step settings_of(const MergedStep& step, const TableStep* part) noexcept nogil:
    return Step(
        part.table.clock - part.table.skipped, part.learning_rate, step.header.divisor,
        step.mode == Mode.kGeo, step.is_replay, part.is_undoable,
    )


cdef void explain(const TableStep* part, string* cause) noexcept with gil:
    failure = (<ServedTable>part.table.served_table).store.failure
    cause[0] = in_table(part.table.lead[0], part.table[0])
    cause.append(<string>failure.encode(errors="backslashreplace"))
