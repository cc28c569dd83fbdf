"""What a server says of itself. For the loop's thread."""

from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._stopwatch import BOUNDS_SECONDS
from stepwire.store._native import NativeStorage, NativeStore
from stepwire.wire._stats_messages import Latency, SessionStats, Stats, TableStats


def take_stats(catalog: Catalog) -> Stats:
    sessions = {table: _of_session(table) for table in catalog.tables if table.steps.session}
    tables = [_of_table(table, sessions.get(table.lead)) for table in catalog.tables]
    tables.sort(key=lambda table: table.name)
    shard, shards = catalog.place if tables else (None, None)
    used = sum(table.bytes or 0 for table in tables)
    storage = catalog.storage
    max_memory = storage.max_memory if isinstance(storage, NativeStorage) else None
    bounds = list(BOUNDS_SECONDS)
    stats = Stats(shard, shards, used, max_memory, bounds, tables, storage.scratch_bytes)
    stats.seconds, stats.bytes_in_place = storage.seconds, storage.bytes_in_place
    stats.snapshot_bytes = storage.snapshot_bytes if isinstance(storage, NativeStorage) else None
    stats.following = catalog.lag and catalog.lag()
    return stats


def _of_table(table: ServedTable, session: SessionStats | None) -> TableStats:
    store, steps = table.store, table.steps
    rows, size = (store.rows, store.bytes) if isinstance(store, NativeStore) else (None, None)
    latency = Latency(table.stopwatch.counts, table.stopwatch.total_seconds)
    return TableStats(steps.name, table.settings.dim, rows, size, steps.clock, session, latency)


def _of_session(table: ServedTable) -> SessionStats:
    terms = table.steps.terms
    awaited, unopened, _ = table.steps.ranks()
    return SessionStats(
        table.steps.world,
        terms.mode if terms else "raw",
        terms.job if terms else None,
        table.stopwatch.running_seconds,
        awaited if table.is_waiting else [],
        unopened,
        table.steps.disconnected_ranks(),
    )
