"""The plans of the changes to one table: its creation and drop, its rows, and its session."""

from functools import partial

import numpy as np

from stepwire.checkpoint._columns import restore_undo
from stepwire.checkpoint._part import Layout, Part
from stepwire.checkpoint._transfer_messages import Place
from stepwire.coordinator._events import Started
from stepwire.coordinator._replay import check_event
from stepwire.log._changes import Assigned, Created, Deleted, Dropped, Happened, Start, UndoPart
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._plan import Plan, Write, just
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._capabilities import Capability
from stepwire.store._store import Store
from stepwire.wire._codes import Code
from stepwire.wire._errors import error


def create(catalog: Catalog, change: Created) -> Plan:
    def write(store: Store) -> list[ServedTable]:
        place = Place(change.shard, change.shards, change.group)
        table = catalog.add(change.table, change.name, change.settings, place)
        table.serve(store, change.settings, change.group, 0)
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
        return [table]

    check_droppable(catalog, table := catalog.with_id(change.table))
    return just(write, [table])


def check_droppable(catalog: Catalog, table: ServedTable) -> None:
    catalog.storage.require(Capability.SNAPSHOT, table.name)
    # A session counts even with no rank connected: after a restart, all are on their way back.
    if table.lead.steps.session:
        raise error(
            Code.TABLE_IN_USE,
            f"table {table.name!r} has a session; close it, or end it with table.abort() or "
            "`stepwire abort`, and then drop the table",
        )


def assign(catalog: Catalog, change: Assigned, data: bytes) -> Plan:
    def reserve() -> Write:
        write_rows = table.store.reserve_assign(keys, rows, change.replace)

        def write() -> None:
            write_rows()
            catalog.remember(change.request)

        return write

    table = catalog.with_id(change.table)
    catalog.storage.require(Capability.SNAPSHOT if change.slots else Capability.ASSIGN, table.name)
    floats = table.settings.dim + (Layout.of(table.settings).slot_floats if change.slots else 0)
    count = count_rows(data, 8 + 4 * floats)
    keys = np.frombuffer(data, np.uint64, count)
    rows = np.frombuffer(data, np.float32, offset=keys.nbytes).reshape(count, floats)
    if not np.isfinite(rows).all():
        raise error(Code.NOT_FINITE, "a row has a NaN or an infinity; nothing was assigned")
    return Plan(reserve, [table])


def delete(catalog: Catalog, change: Deleted, data: bytes) -> Plan:
    def write() -> None:
        table.store.delete(keys)
        catalog.remember(change.request)

    table, keys = catalog.with_id(change.table), np.frombuffer(data, np.uint64, count_rows(data, 8))
    catalog.storage.require(Capability.DELETE, table.name)
    return just(write, [table])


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


def remember_requests(catalog: Catalog, change: Start) -> Plan:
    def write() -> None:
        for request in change.applied:
            catalog.remember(request)

    return just(write)


def restore_undo_part(catalog: Catalog, change: UndoPart, data: bytes) -> Plan:
    table = catalog.with_id(change.table)
    return just(partial(restore_undo, table.store, Part(Layout.of(table.settings), data)))
