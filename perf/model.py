"""A model of a step's time on a cluster, from two costs that are measured on one machine."""

from collections.abc import Iterator

from stepwire.cli._workloads import Workload

LINK_BYTES_A_SECOND, ROUND_TRIP_SECONDS = 100e9 / 8, 50e-6
RANKS, SHARDS = (8, 32, 128, 512), (1, 4, 16, 64, 256)


def wire_seconds(dim: int) -> float:
    """For one row: its key and weights in the pull, then its key and gradient in the commit."""
    return 2 * (8 + 4 * dim) / LINK_BYTES_A_SECOND


def step_seconds(workload: Workload, row: float, call: float, ranks: int, shards: int) -> float:
    """`row` is the seconds that a row costs, and `call` those of a rank's step on one shard."""
    rows = workload.rows * max(ranks / shards, 1)  # At the busiest machine, shard or rank.
    return (
        rows * (row + wire_seconds(workload.dim)) + (ranks + shards) * call + 2 * ROUND_TRIP_SECONDS
    )


def table(workload: Workload, row: float, call: float) -> Iterator[str]:
    yield f"| Ranks | {' | '.join(f'{shards} shards' for shards in SHARDS)} |"
    for ranks in RANKS:
        times = [step_seconds(workload, row, call, ranks, shards) for shards in SHARDS]
        yield f"| {ranks} | {' | '.join(f'{seconds * 1e3:,.0f}' for seconds in times)} |"
