"""A server's stats, as Prometheus's metrics."""

import itertools
from collections.abc import Callable, Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from stepwire.wire._stats_messages import SessionStats, Stats, TableStats

_OF_TABLES: dict[str, tuple[str, Callable[[TableStats], float | None]]] = {
    "table_rows": ("Rows on this shard", lambda table: table.rows),
    "table_bytes": ("Memory of the rows, slots and index", lambda table: table.bytes),
}
_OF_SESSIONS: dict[str, tuple[str, Callable[[SessionStats], float]]] = {
    "session_ranks": ("The session's world, or 0", lambda each: each.world),
    "session_awaited_ranks": ("Ranks that others wait for", lambda each: len(each.awaited)),
    "session_unopened_ranks": ("Ranks that have yet to open", lambda each: len(each.unopened)),
    "session_disconnected_ranks": ("Open ranks that are gone", lambda s: len(s.disconnected)),
    "session_waiting_seconds": ("Age of the step in flight", lambda each: each.waiting_seconds),
}


class StatsCollector(Collector):
    """`take` gives None when the server cannot answer."""

    def __init__(self, take: Callable[[], Stats | None]) -> None:
        self._take = take

    def collect(self) -> Iterator[Metric]:
        stats = self._take()
        yield GaugeMetricFamily("stepwire_ready", "1 if the server answers", stats is not None)
        if stats is None:
            return
        if stats.max_memory is not None:
            yield GaugeMetricFamily("stepwire_max_memory_bytes", "For all tables", stats.max_memory)
        yield GaugeMetricFamily(
            "stepwire_scratch_bytes", "For requests and steps", stats.scratch_bytes
        )
        if stats.snapshot_bytes is not None:
            yield GaugeMetricFamily(
                "stepwire_snapshot_bytes", "For saves, deltas and followers", stats.snapshot_bytes
            )
        if lag := stats.following:
            yield GaugeMetricFamily("stepwire_lag_steps", "Behind the leader", lag.lag_steps)
            yield GaugeMetricFamily("stepwire_lag_seconds", "Behind the leader", lag.lag_seconds)
            stopped = GaugeMetricFamily(
                "stepwire_following_stopped", "1 if it takes no changes, and why", labels=["code"]
            )
            stopped.add_metric([lag.stopped.code if lag.stopped else ""], lag.stopped is not None)
            yield stopped
        for name, (meaning, of_table) in _OF_TABLES.items():
            gauge = GaugeMetricFamily(f"stepwire_{name}", meaning, labels=["table"])
            for table in stats.tables:
                if (value := of_table(table)) is not None:
                    gauge.add_metric([table.name], value)
            yield gauge
        for name, (meaning, of_session) in _OF_SESSIONS.items():
            gauge = GaugeMetricFamily(f"stepwire_{name}", meaning, labels=["table"])
            for table in stats.tables:
                gauge.add_metric([table.name], of_session(table.session) if table.session else 0)
            yield gauge
        yield from _of_steps(stats)


def _of_steps(stats: Stats) -> Iterator[Metric]:
    clocks = CounterMetricFamily("stepwire_steps", "The table's clock", labels=["table"])
    times = HistogramMetricFamily(
        "stepwire_step_seconds", "From a step's first chunk until it is applied", labels=["table"]
    )
    bounds = [*map(str, stats.latency_bounds), "+Inf"]
    for table in stats.tables:
        clocks.add_metric([table.name], table.clock)
        buckets = list(zip(bounds, itertools.accumulate(table.latency.counts), strict=True))
        times.add_metric([table.name], buckets, table.latency.total_seconds)
    yield from (clocks, times)
