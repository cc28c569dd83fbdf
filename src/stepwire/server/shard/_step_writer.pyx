"""Takes a step from the coordinator: reserves it in every table, records it, and writes it."""

from libcpp.string cimport string

from csrc.base cimport Array, span
from csrc.kernels cimport Step
from csrc.table cimport StepResult, TableChange, reserve_step
from stepwire.coordinator.native cimport MergedStep, Mode, TableStep, in_table
from stepwire.server.shard._journal cimport Journal
from stepwire.server.shard._pulls cimport ServedRows
from stepwire.store._native cimport NativeStore
from stepwire.wire._codes cimport Code


cdef int apply_step(void* journal, const MergedStep& step, string* cause) noexcept nogil:
    cdef size_t n
    # A pull uses the arrays in which a reserved step waits, so all are finished first.
    for n in range(step.tables.size()):
        if not step.tables[n].is_skipped:
            (<ServedRows>step.tables[n].table.store).finish_pulls()
    if (<ServedRows>step.lead.store).store.table:
        return <int>apply_to_tables(<Journal>journal, step, cause)
    return <int>apply_to_plugin(<Journal>journal, step, cause)


cdef Code apply_to_tables(Journal journal, const MergedStep& step, string* cause) noexcept nogil:
    cdef Array[TableChange]* room = &(<ServedRows>step.lead.store).changes
    cdef size_t n, count = 0, refuser = 0
    cdef TableStep* part
    if not room.reserve(step.tables.size()):
        cause.assign(b"there is not enough memory for it, so no row was changed")
        return Code.OUT_OF_MEMORY
    for n in range(step.tables.size()):
        part = &step.tables[n]
        if not part.is_skipped:
            room.data()[count] = TableChange(
                (<ServedRows>part.table.store).store.table, &part.merged, settings_of(step, part)
            )
            count += 1
    cdef span[TableChange] changes = span[TableChange](room.data(), count)
    cdef StepResult result = reserve_step(changes, &refuser, journal.logs_steps)
    cdef Code code
    if result == StepResult.kReserved:
        journal.record_and_write(step, changes)
        return Code.OK
    part = &step.tables[0]
    while &part.merged != room.data()[refuser].merged:
        part += 1
    code = (<NativeStore>(<ServedRows>part.table.store).store).refuse_step(result)
    explain(part, cause)
    return code


cdef Code apply_to_plugin(Journal journal, const MergedStep& step, string* cause) noexcept nogil:
    """Such a store cannot reserve, so a failure leaves the step in the tables before that one."""
    cdef size_t n
    cdef TableStep* part
    cdef Step settings
    cdef Code code
    if not journal.record_step(step):
        cause.assign(b"the server could not record it")
        return Code.APPLY_FAILED
    for n in range(step.tables.size()):
        part = &step.tables[n]
        settings = settings_of(step, part)
        code = (<ServedRows>part.table.store).store.apply(&part.merged, &settings)
        if code != Code.OK:
            explain(part, cause)
            return code
        part.is_written = True
    return Code.OK


cdef inline Step settings_of(const MergedStep& step, const TableStep* part) noexcept nogil:
    return Step(
        part.table.clock - part.table.skipped, part.learning_rate, step.header.divisor,
        step.mode == Mode.kGeo, False, part.is_undoable,
    )


cdef void explain(const TableStep* part, string* cause) noexcept with gil:
    failure = (<ServedRows>part.table.store).store.failure
    cause[0] = in_table(part.table.lead[0], part.table[0])
    cause.append(<string>failure.encode(errors="backslashreplace"))
