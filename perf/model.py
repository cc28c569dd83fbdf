"""A model of a step's time on a cluster, from two costs that are measured on one machine."""

from collections.abc import Iterator

import numpy as np

from stepwire.cli._workloads import Workload

ROUND_TRIP_SECONDS = 50e-6
GIGABITS, RANKS, SHARDS = (1, 10, 100), (8, 32, 128), (1, 4, 16, 64, 256)


def wire_seconds(dim: int, gigabits: float) -> float:
    """For one row: its key and weights in the pull, then its key and gradient in the commit."""
    return 2 * (8 + 4 * dim) * 8 / (gigabits * 1e9)


def step_seconds(keys: int, row: float, call: float, ranks: int, shards: int) -> float:
    """`row` is the seconds that a distinct key costs, and `call` those of a rank on one shard."""
    rows = keys * max(ranks / shards, 1)  # At the busiest machine, shard or rank.
    return rows * row + (ranks + shards) * call + 2 * ROUND_TRIP_SECONDS


def table(workload: Workload, row: float, call: float) -> Iterator[str]:
    keys = len(np.unique(workload.indices(0, 0)))
    yield f"| Gbit/s | Ranks | {' | '.join(f'{shards} shards' for shards in SHARDS)} |"
    for gigabits in GIGABITS:
        whole = row + wire_seconds(workload.dim, gigabits)
        for ranks in RANKS:
            times = [step_seconds(keys, whole, call, ranks, shards) * 1e3 for shards in SHARDS]
            yield f"| {gigabits} | {ranks} | {' | '.join(f'{each:,.0f}' for each in times)} |"
