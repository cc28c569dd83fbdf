"""The workloads that every speed figure of the project is measured on."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BATCHES, WARMUP, LR = 32, 32, 0.01
Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Workload:
    """One step is: every rank pulls `rows` keys, then commits a gradient for each."""

    name: str
    dim: int
    world: int
    rows: int  # Each rank has so many in a step, duplicates included.
    universe: int  # So many distinct keys are in the table before timing starts.
    skewed: bool
    steps: int  # So many steps are timed, after the warm-up.
    commits: bool = True
    tables: int = 1  # The tables share `rows` evenly, and `universe` unevenly.
    in_place: bool = False  # Rows and gradients are in arrays of client.empty().

    def table_ranges(self) -> list[range]:
        """Each table's positions. The largest has 100,000 times as many as the smallest."""
        shares = np.cumsum(np.geomspace(1e-5, 1, self.tables))
        spare = self.universe - self.tables
        ends = [n + round(spare * (share / shares[-1])) for n, share in enumerate(shares, 1)]
        return [range(*pair) for pair in itertools.pairwise([0, *ends])]

    def indices(self, rank: int, step: int) -> NDArray[np.int64]:
        """Positions in 0..universe, for peers that only have a dense table."""
        uniform = np.random.default_rng([rank, step]).random(
            (self.tables, self.rows // self.tables)
        )
        starts, sizes = np.array([(r.start, len(r)) for r in self.table_ranges()]).T[:, :, None]
        drawn = (uniform * sizes).astype(np.int64)
        if self.skewed:  # The draws are log-uniform, which is Zipf with exponent 1.
            drawn = ((sizes**uniform).astype(np.int64) - 1) * 2_654_435_761 % sizes
        return np.ravel(starts + drawn)

    def batches(self, rank: int) -> list[NDArray[np.int64]]:
        return [self.indices(rank, batch) for batch in range(BATCHES)]

    def grads(self, rank: int) -> Rows:
        shape = (self.rows, self.dim)
        return np.random.default_rng(rank).standard_normal(shape, dtype=np.float32)

    def initial_table(self) -> Rows:
        """numpy allocates the table, because it asks for transparent huge pages."""
        return np.random.default_rng(99).random((self.universe, self.dim), dtype=np.float32)

    def timed(self, step: Callable[[int], object]) -> list[float]:
        """The seconds that each call of step(batch number) takes, after the warm-up."""
        times = []
        for count in range(WARMUP + self.steps):
            start = time.perf_counter_ns()
            step(count % BATCHES)
            times.append(time.perf_counter_ns() - start)
        return [nanoseconds / 1e9 for nanoseconds in times[WARMUP:]]

    def check(self, final: Rows, at: NDArray[np.int64] | slice = slice(None)) -> None:
        """Raises unless these are the rows after the warm-up and the timed steps."""
        want = self._reference()[at]
        for i in range(0, len(want), 1 << 16):
            a, b = final[i : i + (1 << 16)], want[i : i + (1 << 16)]
            if not (np.abs(a - b) <= 2e-4 * (1 + np.abs(b).max(axis=1, keepdims=True))).all():
                raise ValueError(f"{self.name} ended with rows off by {np.abs(a - b).max():g}")

    def _reference(self) -> Rows:
        """Returns the rows that the steps should leave, with sums in float64."""
        table = self.initial_table()
        if not self.commits:
            return table
        uses = np.bincount(np.arange(WARMUP + self.steps) % BATCHES)
        ids = np.array([self.batches(rank) for rank in range(self.world)])
        touched, slots = np.unique(ids, return_inverse=True)
        slots = slots.reshape(self.world, -1)
        total = np.zeros((self.dim, len(touched)))
        for rank in range(self.world):
            for d, column in enumerate(self.grads(rank).T.astype(np.float64, order="C")):
                total[d] += np.bincount(slots[rank], np.outer(uses, column).ravel(), len(touched))
        for i in range(0, len(touched), 4096):
            table[touched[i : i + 4096]] -= LR / self.world * total[:, i : i + 4096].T
        return table


def scatter(indices: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Spread positions over 63 bits, one to one, as hashed feature ids are."""
    spread = (indices.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return spread & np.uint64(2**63 - 1)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("ctr", dim=16, world=2, rows=26_624, universe=10**7, skewed=True, steps=320),
        Workload(
            "dlrm", dim=16, world=2, rows=26_624, universe=10**7, skewed=True, steps=320, tables=26
        ),
        Workload("wide", dim=128, world=2, rows=16_384, universe=10**6, skewed=False, steps=128),
        Workload("tiny", dim=16, world=1, rows=16, universe=10**5, skewed=False, steps=1600),
        Workload(
            "fetch",
            dim=128,
            world=1,
            rows=500,
            universe=200_000,
            skewed=False,
            steps=1600,
            commits=False,
        ),
    )
}
