"""The reply to STATS. docs/guides/operating.md describes each field."""

from msgspec import Struct

from stepwire.wire._messages import Count


class SessionStats(Struct):
    world: int
    mode: str
    job: str | None
    waiting_seconds: float
    awaited: list[int]
    unopened: list[int]
    disconnected: list[int]


class Latency(Struct):
    counts: list[Count]
    total_seconds: float


class TableStats(Struct):
    name: str
    dim: int
    rows: int | None
    bytes: Count | None
    clock: int
    session: SessionStats | None
    latency: Latency
    doubted: bool = False


class Stoppage(Struct):
    code: str
    message: str


class Following(Struct):
    leader: str
    lag_steps: Count
    lag_seconds: float
    stopped: Stoppage | None


class Stats(Struct):
    shard: int | None
    shards: int | None
    bytes: Count
    max_memory: Count | None
    latency_bounds: list[float]
    tables: list[TableStats]
    scratch_bytes: Count
    seconds: dict[str, float]
    bytes_in_place: Count
    snapshot_bytes: Count | None
    following: Following | None

    def __post_init__(self) -> None:
        buckets = len(self.latency_bounds) + 1
        if buckets < 2 or any(len(table.latency.counts) != buckets for table in self.tables):
            raise ValueError("the latency counts do not match their bounds")
