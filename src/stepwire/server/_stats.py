"""What a server says of itself. For the loop's thread."""

from stepwire.server._catalog import Catalog
from stepwire.server._stopwatch import BOUNDS_SECONDS
from stepwire.server._table import ServedTable
from stepwire.store._native import NativeStore
from stepwire.wire._stats_messages import Latency, SessionStats, Stats, TableStats


def take_stats(catalog: Catalog) -> Stats:
    tables = sorted(map(_of_table, catalog.tables), key=lambda table: table.name)
    shard, shards = catalog.place if tables else (None, None)
    used = sum(table.bytes or 0 for table in tables)
    return Stats(shard, shards, used, catalog.max_memory, list(BOUNDS_SECONDS), tables)


def _of_table(table: ServedTable) -> TableStats:
    store, steps = table.store, table.steps
    rows, size = (store.rows, store.bytes) if isinstance(store, NativeStore) else (None, None)
    session = _of_session(table) if steps.session else None
    latency = Latency(table.stopwatch.counts, table.stopwatch.total_seconds)
    return TableStats(steps.name, table.settings.dim, rows, size, steps.clock, session, latency)


def _of_session(table: ServedTable) -> SessionStats:
    terms = table.steps.terms if table.steps.opened else None
    awaited, unopened, _ = table.steps.ranks()
    return SessionStats(
        table.world,
        terms.mode if terms else "raw",
        terms.job if terms else None,
        table.stopwatch.running_seconds,
        awaited if table.is_waiting else [],
        unopened,
        table.disconnected_ranks(),
    )
