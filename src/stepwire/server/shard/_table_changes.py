"""The plans of the changes to one table: its creation and drop, its rows, and its session."""

from functools import partial

import numpy as np
import xxhash

from stepwire.checkpoint._columns import restore_undo
from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._part import Layout, Part
from stepwire.checkpoint._transfer_messages import Place, in_session
from stepwire.coordinator._events import Edited, Failed, Started
from stepwire.coordinator._replay import check_event
from stepwire.log._changes import (
    Assigned,
    Created,
    Deleted,
    Doubted,
    Dropped,
    Happened,
    Noted,
    Start,
    UndoPart,
)
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._plan import Plan, Write, just
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._capabilities import Capability
from stepwire.store._store import Store
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import hash_of

DOUBTED = (
    "its server's machine has stopped uncleanly under --no-fsync, so it may have lost acknowledged "
    "changes; load a checkpoint, or start that server with --accept-loss to go on from what it "
    "has. In Sync, shards that have lost different steps need the load"
)


def model_of(given: int, group: str, name: str) -> int:
    """Logs of formats 1 and 2 have no model ids, so every shard works out the same ones."""
    return given or hash_of(group, name)


def create(catalog: Catalog, change: Created) -> Plan:
    def write(store: Store) -> list[ServedTable]:
        place = Place(change.shard, change.shards, change.group)
        table = catalog.add(change.table, change.name, change.settings, place)
        clock, skipped = store.first_clock + store.first_skipped, store.first_skipped
        described = LiveTable(change.name, change.settings, clock, skipped=skipped)
        described.model = model_of(change.model, change.group, change.name)
        table.serve(store, described, change.group, catalog.is_copy)
        return [table]

    if change.name in catalog.by_name or not catalog.is_vacant(change.table):
        raise ValueError(f"table {change.name!r} is created twice")
    return Plan(lambda: partial(write, catalog.storage.open(change.name, change.settings)))


def drop(catalog: Catalog, change: Dropped) -> Plan:
    def write() -> list[ServedTable]:
        catalog.remove(table)
        table.store.discard()
        if not catalog.is_copy and (load := catalog.load_of(table.name)):
            load.discarded[table.name] = table
        else:
            catalog.remember_drop(table.lineage.model)
        return [table]

    check_no_session(catalog, table := catalog.with_id(change.table), "drop")
    return just(write, [table])


def check_no_session(catalog: Catalog, table: ServedTable, verb: str) -> None:
    catalog.storage.require(Capability.SNAPSHOT, table.name)
    # A session counts even with no rank connected: after a restart, all are on their way back.
    if table.lead.steps.session:
        raise in_session(table.name, verb)


def assign(catalog: Catalog, change: Assigned, data: bytes) -> Plan:
    def reserve() -> Write:
        write_rows = table.store.reserve_assign(keys, rows, change.replace, change.keeps_slots)

        def write() -> None:
            write_rows()
            _note_edit(catalog, table, change, data)

        return write

    table = catalog.with_id(change.table)
    is_native = change.slots or change.keeps_slots
    catalog.storage.require(Capability.SNAPSHOT if is_native else Capability.ASSIGN, table.name)
    floats = table.settings.dim + (Layout.of(table.settings).slot_floats if change.slots else 0)
    count = count_rows(data, 8 + 4 * floats)
    keys = np.frombuffer(data, np.uint64, count)
    rows = np.frombuffer(data, np.float32, offset=keys.nbytes).reshape(count, floats)
    if rows.size and not np.isfinite([rows.min(), rows.max()]).all():
        raise error(Code.NOT_FINITE, "a row has a NaN or an infinity; nothing was assigned")
    return Plan(reserve, [table])


def delete(catalog: Catalog, change: Deleted, data: bytes) -> Plan:
    def write() -> None:
        table.store.delete(keys)
        _note_edit(catalog, table, change, data)

    table, keys = catalog.with_id(change.table), np.frombuffer(data, np.uint64, count_rows(data, 8))
    catalog.storage.require(Capability.DELETE, table.name)
    return just(write, [table])


def _note_edit(
    catalog: Catalog, table: ServedTable, change: Assigned | Deleted, data: bytes
) -> None:
    catalog.remember(change.request)
    table.steps.take(Edited(hash_of(change, change.request or xxhash.xxh3_64_intdigest(data))))


def note(catalog: Catalog, change: Noted) -> Plan:
    def write() -> list[ServedTable]:
        catalog.remember(change.request)
        table.note = change.note
        return [table]

    table = catalog.with_id(change.table)
    return just(write)


def doubt(catalog: Catalog, change: Doubted) -> Plan:
    def write() -> list[ServedTable]:
        affected = []
        for table in tables:
            table.is_doubted = True
            affected += end_session(catalog, table, Failed(Code.STATE_LOST, DOUBTED))
        return affected

    tables = catalog.tables if change.tables is None else list(map(catalog.with_id, change.tables))
    return just(write)


def trust(catalog: Catalog) -> Plan:
    def write() -> None:
        for table in catalog.tables:
            table.is_doubted = False

    return just(write)


def end_session(catalog: Catalog, table: ServedTable, failure: Failed) -> list[ServedTable]:
    """Fails the table's live session, if it has one. Returns the tables that this affected."""
    if not (lead := table.lead).steps.session:
        return []
    lead.steps.take(failure)
    lead.stopwatch.cancel()
    return after_event(catalog, lead)


def count_rows(data: bytes, row_bytes: int) -> int:
    if len(data) % row_bytes:
        raise error(Code.BAD_SIZE, f"{len(data):,} bytes do not make rows of {row_bytes:,} each")
    return len(data) // row_bytes


def take_event(catalog: Catalog, change: Happened) -> Plan:
    def reserve() -> Write:
        if isinstance(event, Started):
            lead.steps.reserve(event.world, 1 + len(others))
        return write

    def write() -> list[ServedTable]:
        lead.steps.take(event, other_steps)
        if others:
            catalog.sessions[lead] = [lead, *others]
            return catalog.sessions[lead]
        return after_event(catalog, lead)

    lead, event = catalog.with_id(change.table), change.event
    names = event.others if isinstance(event, Started) else None
    others = [catalog.by_name[name] for name in names or ()]
    for table in (lead, *others) if isinstance(event, Started) else ():
        if table.is_doubted:
            raise error(Code.STATE_LOST, f"table {table.name!r} cannot be trained: {DOUBTED}")
    check_event(lead.steps, event, other_steps := tuple(table.steps for table in others))
    return Plan(reserve)


def after_event(catalog: Catalog, lead: ServedTable) -> list[ServedTable]:
    """Frees what a session has left, if it is over. Returns the tables that the event affected."""
    if lead.steps.session:
        return [lead]
    tables = catalog.sessions.pop(lead, [lead])
    for table in tables:
        table.release_undo()
    return tables


def remember_past(catalog: Catalog, change: Start) -> Plan:
    def write() -> None:
        for request in change.applied:
            catalog.remember(request)
        for model in change.dropped_models:
            catalog.remember_drop(model)

    return just(write)


def restore_undo_part(catalog: Catalog, change: UndoPart, data: bytes) -> Plan:
    table = catalog.with_id(change.table)
    return just(partial(restore_undo, table.store, Part(Layout.of(table.settings), data)))
