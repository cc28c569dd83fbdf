"""What a server says of itself. Only the loop's thread may ask."""

from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._stopwatch import BOUNDS_SECONDS
from stepwire.store._capabilities import Capability
from stepwire.wire._stats_messages import Following, Latency, SessionStats, Stats, TableStats


def take_stats(catalog: Catalog, following: Following | None) -> Stats:
    storage = catalog.storage
    measures = Capability.MEASURE in storage.capabilities
    sessions = {table: _of_session(table) for table in catalog.tables if table.steps.session}
    tables = [_of_table(table, sessions.get(table.lead), measures) for table in catalog.tables]
    tables.sort(key=lambda table: table.name)
    shard, shards = catalog.place if tables else (None, None)
    return Stats(
        shard,
        shards,
        sum(table.bytes or 0 for table in tables),
        storage.max_memory,
        list(BOUNDS_SECONDS),
        tables,
        storage.scratch_bytes,
        storage.seconds,
        storage.bytes_in_place,
        storage.snapshot_bytes if measures else None,
        following,
    )


def _of_table(table: ServedTable, session: SessionStats | None, measures: bool) -> TableStats:
    store, steps = table.store, table.steps
    rows, size = (store.rows, store.bytes) if measures else (None, None)
    latency = Latency(table.stopwatch.counts, table.stopwatch.total_seconds)
    return TableStats(
        steps.name, table.settings.dim, rows, size, steps.clock, session, latency, table.is_doubted
    )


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
