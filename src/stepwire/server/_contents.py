"""The operations on a native table's rows, other than steps and pulls."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from stepwire.server._holds import Holds
from stepwire.server._journal import Journal
from stepwire.server._loop import Loop
from stepwire.server._request import Reply, Request
from stepwire.server._table import ServedTable
from stepwire.store._checkpoint import StoredTable
from stepwire.store._log_notes import Assigned, Deleted
from stepwire.store._native import NativeStore
from stepwire.store._plugins import only_pulls_and_applies
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Assign, Digest, Scan, decode, decode_with


def native_store(table: ServedTable) -> NativeStore:
    if not isinstance(table.store, NativeStore):
        raise only_pulls_and_applies(f"table {table.steps.name!r}")
    return table.store


def as_stored(table: ServedTable) -> StoredTable:
    return StoredTable(table.steps.name, table.settings, table.steps.clock, native_store(table))


def count_rows(data: bytes, row_bytes: int) -> int:
    if len(data) % row_bytes:
        raise error(Code.BAD_SIZE, f"{len(data):,} bytes do not make rows of {row_bytes:,} each")
    return len(data) // row_bytes


def assign_rows(table: ServedTable, data: bytes, replace: bool) -> None:
    dim = table.settings.dim
    count = count_rows(data, 8 + 4 * dim)
    keys = np.frombuffer(data, np.uint64, count)
    rows = np.frombuffer(data, np.float32, offset=keys.nbytes).reshape(count, dim)
    if not np.isfinite(rows).all():
        raise error(Code.NOT_FINITE, "a row has a NaN or an infinity; nothing was assigned")
    table.finish_pulls()
    native_store(table).assign(keys, rows, replace)


def delete_rows(table: ServedTable, data: bytes) -> None:
    keys = np.frombuffer(data, np.uint64, count_rows(data, 8))
    table.finish_pulls()
    native_store(table).delete(keys)


class Contents:
    def __init__(self, loop: Loop, holds: Holds, journal: Journal) -> None:
        self._loop, self._holds, self._journal = loop, holds, journal
        self._next_digests: dict[ServedTable, list[Callable[[], None]]] = {}

    def scan(self, request: Request) -> Reply:
        return native_store(request.table).keys_on(decode(request.body, Scan).page).tobytes()

    def assign(self, request: Request) -> Reply:
        if self._holds.has_to_wait(request, self.assign):
            return None
        message, data = decode_with(request.body, Assign)
        assign_rows(request.table, data, message.replace)
        self._journal.note(Assigned(request.table.id, message.replace), data)
        return b""

    def delete(self, request: Request) -> Reply:
        if self._holds.has_to_wait(request, self.delete):
            return None
        delete_rows(request.table, request.body)
        self._journal.note(Deleted(request.table.id), request.body)
        return b""

    def discard(self, table: ServedTable) -> None:
        """Frees a dropped table's rows, after any save or digest that is reading them."""
        self._holds.when_free(table, native_store(table).discard)

    def digest(self, request: Request) -> Reply:
        store, table = native_store(request.table), request.table
        # Digests take turns, or a stream of them could keep a step waiting for ever.
        if table in self._next_digests:
            self._next_digests[table].append(self._holds.postponed(request, self.digest))
        else:
            self._holds.read([table], store.digest, partial(self._digested, request, table))
            self._next_digests[table] = []
        return None

    def _digested(
        self, request: Request, table: ServedTable, work: Future[tuple[int, int]]
    ) -> None:
        request.respond(lambda: Digest(*work.result()))
        for later in self._next_digests.pop(table):
            self._loop.post(later)  # After the changes that waited.
