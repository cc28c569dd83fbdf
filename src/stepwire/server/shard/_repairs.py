"""What a repair does to one shard's tables, at first and when the log is replayed."""

from collections.abc import Iterable

from msgspec.structs import replace

from stepwire.coordinator._opens import LEVEL_STEPS_MAX, too_far_behind
from stepwire.coordinator._steps import Steps
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._native import NativeStore
from stepwire.wire._messages import Settle, Target


def with_companions(catalog: Catalog, tables: Iterable[ServedTable]) -> list[ServedTable]:
    """These tables, those of their live sessions, and those that share an undoable step."""
    found, undo_sessions = dict.fromkeys(tables), set[int]()
    fresh = list(found)
    while fresh:
        leads = dict.fromkeys(table.lead for table in fresh)
        more = [*leads, *(catalog.named(each.name) for lead in leads for each in _others(lead))]
        if sessions := {table.steps.undo_session for table in fresh} - undo_sessions - {0}:
            undo_sessions |= sessions
            more += [table for table in catalog.tables if table.steps.undo_session in sessions]
        fresh = [table for table in dict.fromkeys(more) if table not in found]
        found |= dict.fromkeys(fresh)
    return list(found)


def _others(lead: ServedTable) -> tuple[Steps, ...]:
    return lead.steps.others if lead.steps.session else ()


def freeze(tables: Iterable[ServedTable], epoch: int) -> None:
    for table in tables:
        table.steps.set_repair_state(replace(table.steps.repair_state, epoch=epoch, frozen=True))
        table.follow_repair(False)


def is_moved(table: ServedTable, target: Target) -> bool:
    """Whether settling changes the table's store. Raises if that would take too long."""
    if (missing := _missing_steps(table, target)) > LEVEL_STEPS_MAX:
        raise too_far_behind(table.steps.name)
    return missing > 0 or _undoes(table, target)


def settle(catalog: Catalog, order: Settle) -> list[ServedTable]:
    """Takes the tables to their targets and thaws them. Their sessions have yet to commit."""
    tables = [catalog.named(target.name) for target in order.targets]
    for table, target in zip(tables, order.targets, strict=True):
        if target.keep is not None:
            _move(table, target, target.keep)
    # This comes second, so that a store that fails leaves every table frozen for the next repair.
    for table in tables:
        table.steps.set_repair_state(replace(table.steps.repair_state, frozen=False))
        table.follow_repair(order.resend)
    return tables


def _undoes(table: ServedTable, target: Target) -> bool:
    return table.steps.undo_session != 0 and table.steps.clock - 1 == target.keep


def _missing_steps(table: ServedTable, target: Target) -> int:
    """The empty steps that the table lacks. A plug-in store cannot skip, so it needs them all."""
    wanted = target.applied if isinstance(table.store, NativeStore) else target.level
    return wanted - (table.steps.clock - table.steps.skipped)


def _move(table: ServedTable, target: Target, keep: int) -> None:
    steps, store = table.steps, table.store
    if is_moved(table, target):
        table.finish_pulls()
    if _undoes(table, target):
        assert isinstance(store, NativeStore)
        was_skipped = steps.repair_state.undo_is_skip
        if not was_skipped:
            store.undo_step()
        steps.set_clock(keep, steps.skipped - was_skipped)
        steps.set_repair_state(replace(steps.repair_state, stamp=0, undo_session=0))
    if steps.clock <= keep:  # Every shard has these steps.
        steps.set_repair_state(replace(steps.repair_state, undo_session=0))
    if _missing_steps(table, target) <= 0 and steps.clock >= target.level:
        return
    # The other shards may not hear of this, and must then be brought up by the next repair.
    steps.set_repair_state(replace(steps.repair_state, uneven=True, stamp=0, undo_session=0))
    applied = steps.clock - steps.skipped
    for _ in range(_missing_steps(table, target)):
        store.apply_empty_step(applied, steps.dim)
        applied += 1
        steps.set_clock(clock := max(steps.clock, applied), clock - applied)
    steps.set_clock(clock := max(steps.clock, target.level), clock - applied)
