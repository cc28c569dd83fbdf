"""The operations on a table's rows, other than steps and pulls."""

from functools import partial

import numpy as np

from stepwire.checkpoint._snapshot import Snapshot
from stepwire.checkpoint._tables import StoredTable
from stepwire.log._notes import Assigned, Deleted
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._served_transfer import ServerContext
from stepwire.server.shard._journal import Journal
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.snapshots._reader import Entry
from stepwire.store._native import NativeStore, slot_floats
from stepwire.store._plugins import needs_native_table
from stepwire.store._store import PluginStore
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Assign, Scan, decode, decode_with


def native_store(table: ServedTable) -> NativeStore:
    if not isinstance(table.store, NativeStore):
        raise needs_native_table(f"table {table.steps.name!r}")
    return table.store


def editable_store(table: ServedTable) -> NativeStore | PluginStore:
    return table.store if isinstance(table.store, PluginStore) else native_store(table)


def as_stored(table: ServedTable) -> StoredTable:
    steps = table.steps
    store = native_store(table)
    return StoredTable(steps.name, table.settings, steps.clock, store, steps.skipped)


def count_rows(data: bytes, row_bytes: int) -> int:
    if len(data) % row_bytes:
        raise error(Code.BAD_SIZE, f"{len(data):,} bytes do not make rows of {row_bytes:,} each")
    return len(data) // row_bytes


def assign_rows(table: ServedTable, data: bytes, note: Assigned, journal: Journal) -> None:
    dim = table.settings.dim + (slot_floats(native_store(table).settings) if note.slots else 0)
    count = count_rows(data, 8 + 4 * dim)
    keys = np.frombuffer(data, np.uint64, count)
    rows = np.frombuffer(data, np.float32, offset=keys.nbytes).reshape(count, dim)
    if not np.isfinite(rows).all():
        raise error(Code.NOT_FINITE, "a row has a NaN or an infinity; nothing was assigned")
    table.finish_pulls()
    editable_store(table).assign(keys, rows, note.replace, partial(journal.record, note, data))


def delete_rows(table: ServedTable, data: bytes, note: Deleted, journal: Journal) -> None:
    keys, store = np.frombuffer(data, np.uint64, count_rows(data, 8)), editable_store(table)
    table.finish_pulls()
    journal.record(note, data)
    store.delete(keys)


class Contents:
    def __init__(self, context: ServerContext) -> None:
        self._context, self._barrier, self._catalog = context, context.barrier, context.catalog

    def scan(self, request: Request) -> Reply:
        return native_store(request.table).keys_on(decode(request.body, Scan).page).tobytes()

    def assign(self, request: Request) -> Reply:
        if request.lasting_id in self._catalog.applied:
            return b""
        if self._barrier.has_to_wait(request, self.assign):
            return None
        message, data = decode_with(request.body, Assign)
        note = Assigned(request.table.id, message.replace, request.lasting_id, message.slots)
        assign_rows(request.table, data, note, self._catalog.journal)
        self._catalog.applied.add(note.request)
        return b""

    def delete(self, request: Request) -> Reply:
        if request.lasting_id in self._catalog.applied:
            return b""
        if self._barrier.has_to_wait(request, self.delete):
            return None
        note = Deleted(request.table.id, request.lasting_id)
        delete_rows(request.table, request.body, note, self._catalog.journal)
        self._catalog.applied.add(note.request)
        return b""

    def digest(self, request: Request) -> Reply:
        entry = Entry(request.table, stored := as_stored(request.table), Snapshot(stored.store))
        view = self._context.snapshots.open([entry], request.connection.read_only is None)
        self._context.respond_later(request, view.digest())
        return None
