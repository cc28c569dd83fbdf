"""The tables of a read-only server, which have weights and no slots."""

import time
from collections.abc import Iterable

import xxhash
from msgspec.structs import replace

from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.checkpoint._columns import restore, weights_of
from stepwire.checkpoint._part import Layout, Part
from stepwire.checkpoint._share import read_ahead
from stepwire.checkpoint._tables import StoredTable
from stepwire.server.net._dispatch import TABLE_POSITION_BITS
from stepwire.server.requests._row_requests import native_store
from stepwire.server.shard._catalog import Catalog, read_settings
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._native import NativeStorage
from stepwire.store._settings import DEFAULT_OPTIMIZER, TableSettings
from stepwire.wire._stats_messages import Following
from stepwire.wire._transfer_messages import ChangeSet, FollowedTable


class Replica:
    """For the loop's thread. A batch is staged part by part, and then shows all at once."""

    def __init__(self, catalog: Catalog, storage: NativeStorage) -> None:
        self._catalog, self._storage = catalog, storage
        catalog.is_copy = True
        self._batch = ChangeSet(0, 1, [], [])
        self._whole: dict[int, StoredTable] = {}  # These two are by position in the batch.
        self._changed: dict[int, list[Part]] = {}
        self._lag_steps, self._began_at, self._current_at = 0, 0.0, time.monotonic()

    def lag(self, leader: str) -> Following:
        return Following(leader, self._lag_steps, time.monotonic() - self._current_at)

    def begin(self, batch: ChangeSet) -> None:
        self.abandon()
        self._batch, self._began_at, self._lag_steps = batch, time.monotonic(), 0
        for position, table in enumerate(batch.tables):
            served = self._catalog.with_id(table.id)
            behind = table.clock - (served.steps.clock if served else 0)
            self._lag_steps = max(self._lag_steps, behind)
            if table.settings is not None:
                self._whole[position] = self._open(table, read_settings(table.settings))
            else:
                self._changed[position] = []

    def add(self, position: int, data: bytes) -> None:
        if (whole := self._whole.get(position)) is not None:
            restore(whole.store, Part(Layout.of(whole.store.settings), data))
        else:
            store = native_store(self._catalog.named(self._batch.tables[position].name))
            self._changed[position].append(Part(Layout.of(store.settings), data))

    def commit(self, is_first: bool) -> None:
        """A first batch has every table that the leader has."""
        batch, catalog = self._batch, self._catalog
        kept, dropped = {table.id for table in batch.tables}, set(batch.dropped)
        self._drop(t for t in catalog.tables if t.id in dropped or (is_first and t.id not in kept))
        for position, table in enumerate(batch.tables):
            if position in self._whole:
                place = batch.shard, batch.shards, ""
                _, old = catalog.replace(self._whole.pop(position), *place, table.load, table.id)
                if old is not None:
                    old.discard()  # type: ignore[attr-defined]
            else:
                self._change(table, self._changed.pop(position))
        self._current_at = self._began_at

    def abandon(self) -> None:
        self._changed.clear()
        while self._whole:
            self._whole.popitem()[1].store.discard()

    def load(self, checkpoint: Checkpoint) -> None:
        """Its ids follow from the checkpoint's, so that clients' handles outlast a restart."""
        mark = 1 + (xxhash.xxh3_64_intdigest(checkpoint.id.encode()) >> 2 + TABLE_POSITION_BITS)
        for position, saved in enumerate(checkpoint.tables.values()):
            table_id = mark << TABLE_POSITION_BITS | position
            described = FollowedTable(table_id, saved.name, saved.clock, saved.skipped, 0)
            stored = self._open(described, saved.settings)
            for part in read_ahead(saved.files):
                # A later delta's counter stands for a row that has gone.
                stored.store.delete(part.counter_keys)
                restore(stored.store, weights_of(part))
            self._catalog.replace(stored, 0, 1, "", 0, table_id)

    def _open(self, table: FollowedTable, settings: TableSettings) -> StoredTable:
        bare = replace(settings, optimizer=DEFAULT_OPTIMIZER, admission=None)
        store = self._storage.open(table.name, bare, table.clock, table.skipped)
        return StoredTable(table.name, settings, table.clock, store, table.skipped)

    def _change(self, table: FollowedTable, parts: list[Part]) -> None:
        store = native_store(served := self._catalog.named(table.name))
        served.finish_pulls()
        try:
            store.catch_up(table.clock - table.skipped, sum(len(part.keys) for part in parts))
            for part in parts:
                restore(store, part, mostly_known=True)
        except BaseException:
            self._drop([served])  # It may have part of a step.
            raise
        served.steps.set_clock(table.clock, table.skipped)

    def _drop(self, tables: Iterable[ServedTable]) -> None:
        for table in list(tables):
            self._catalog.drop(table)
            native_store(table).discard()
