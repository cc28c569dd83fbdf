"""The plans of a repair's two changes. docs/internals/protocol.md says how a client uses them."""

from collections.abc import Iterable

from stepwire.coordinator._events import Froze, Kept, Levelled, Thawed, Undid
from stepwire.log._changes import Frozen, Settled
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._plan import Plan, just
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._capabilities import Capability
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Target

# This many empty steps take the loop a second or so.
# A dead rank leaves shards at most 65,536 steps apart.
_LEVEL_STEPS_MAX = 1 << 20


def with_companions(catalog: Catalog, tables: Iterable[ServedTable]) -> list[ServedTable]:
    """These tables, those of their live sessions, and those that share an undoable step."""
    found, undo_sessions = dict.fromkeys(tables), set[int]()
    fresh = list(found)
    while fresh:
        leads = dict.fromkeys(table.lead for table in fresh)
        more = [table for lead in leads for table in catalog.sessions.get(lead, ())]
        if sessions := {table.steps.undo_session for table in fresh} - undo_sessions - {0}:
            undo_sessions |= sessions
            more += [table for table in catalog.tables if table.steps.undo_session in sessions]
        fresh = [table for table in dict.fromkeys(more) if table not in found]
        found |= dict.fromkeys(fresh)
    return list(found)


def freeze(catalog: Catalog, change: Frozen) -> Plan:
    def write() -> list[ServedTable]:
        for table in tables:
            table.steps.take(Froze(change.epoch))
        return tables

    tables = [catalog.by_name[name] for name in change.tables]
    return just(write)


def settle(catalog: Catalog, change: Settled) -> Plan:
    def write() -> list[ServedTable]:
        for table, target in zip(tables, order.targets, strict=True):
            if target.keep is not None:
                _move(catalog, table, target, target.keep)
        # The thaw comes second, so that a failing plug-in store leaves all for the next repair.
        for table in tables:
            table.steps.take(Thawed(order.resend))
            table.release_undo()
            if order.resend:
                table.stopwatch.cancel()
        for table in tables:
            table.steps.commit_complete()
        return tables

    order = change.settle
    tables = [catalog.by_name[target.name] for target in order.targets]
    return just(write, moved_by(catalog, order.targets))


def moved_by(catalog: Catalog, targets: Iterable[Target]) -> list[ServedTable]:
    """The tables whose stores the targets change. Raises if that would take too long."""
    moved = []
    for target in targets:
        table = catalog.by_name[target.name]
        if (missing := _missing_steps(catalog, table, target)) > _LEVEL_STEPS_MAX:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"this shard of table {table.name!r} is over {_LEVEL_STEPS_MAX:,} steps behind "
                "another; save the table and load it, to bring them level",
            )
        if missing > 0 or _undoes(table, target):
            moved.append(table)
    return moved


def _undoes(table: ServedTable, target: Target) -> bool:
    return table.steps.undo_session != 0 and table.steps.clock - 1 == target.keep


def _missing_steps(catalog: Catalog, table: ServedTable, target: Target) -> int:
    """The empty steps that the table lacks. A store that cannot skip needs one for a skip too."""
    wanted = target.applied if Capability.SKIP in catalog.storage.capabilities else target.level
    return wanted - (table.steps.clock - table.steps.skipped)


def _move(catalog: Catalog, table: ServedTable, target: Target, keep: int) -> None:
    steps = table.steps
    if _undoes(table, target):
        undo(table)
    if steps.clock <= keep:
        steps.take(Kept())
    missing, applied = _missing_steps(catalog, table, target), steps.clock - steps.skipped
    # Each empty step is counted at once, since a plug-in store may fail at the next.
    for done in range(applied, applied + missing):
        table.store.apply_empty_step(done, steps.dim)
        steps.take(Levelled(clock := max(steps.clock, done + 1), clock - done - 1))
    if steps.clock < target.level:
        steps.take(Levelled(target.level, steps.skipped + target.level - steps.clock))


def undo(table: ServedTable) -> None:
    if not table.steps.repair_state.undo_is_skip:
        table.store.undo_step()
    table.steps.take(Undid())
