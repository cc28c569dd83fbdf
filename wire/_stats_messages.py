"""The reply to STATS. docs/operating.md describes each field."""

from msgspec import Struct


class SessionStats(Struct):
    world: int
    mode: str
    job: str | None
    waiting_seconds: float
    awaited: list[int]
    unopened: list[int]
    disconnected: list[int]


class Latency(Struct):
    counts: list[int]
    total_seconds: float


class TableStats(Struct):
    name: str
    dim: int
    rows: int | None
    bytes: int | None
    clock: int
    session: SessionStats | None
    latency: Latency


class Stats(Struct):
    shard: int | None
    shards: int | None
    bytes: int
    max_memory: int | None
    latency_bounds: list[float]
    tables: list[TableStats]
