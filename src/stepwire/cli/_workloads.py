"""The workloads that every speed figure of the project is measured on."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import stepwire as sw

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
    wire: Literal["float32", "bfloat16"] = "float32"
    ahead: bool = False  # Each batch is prefetched while the one before it is computed.
    compute_seconds: float = 0  # A rank sleeps so long before it commits, as if for a GPU.

    @property
    def batch_count(self) -> int:
        """The steps go round so many batches."""
        return BATCHES

    def settings(self) -> dict[str, Any]:
        return {"optimizer": sw.SGD(LR)}

    def enter(self, rank: int) -> None:
        """Runs first in each rank's process."""

    def fill(self, tables: list[sw.Table]) -> Callable[[], None]:
        """Readies the tables. Returns what checks them after the steps."""
        keys = [scatter(np.arange(each.start, each.stop)) for each in self.table_ranges()]
        ends = np.cumsum([len(each) for each in keys[:-1]], dtype=int)
        pairs = list(zip(tables, keys, strict=True))
        for (table, own), rows in zip(pairs, np.split(self.initial_table(), ends), strict=True):
            table.assign(own, rows)
        return lambda: self.check(np.concatenate([table.pull(own) for table, own in pairs]))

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
        return [self.indices(rank, batch) for batch in range(self.batch_count)]

    def grads(self, rank: int) -> Rows:
        shape = (self.rows, self.dim)
        return np.random.default_rng(rank).standard_normal(shape, dtype=np.float32)

    def initial_table(self) -> Rows:
        """numpy allocates the table, because it asks for transparent huge pages."""
        return np.random.default_rng(99).random((self.universe, self.dim), dtype=np.float32)

    def timed(self, step: Callable[[int], object]) -> list[float]:
        """The seconds that each call of step(batch number) takes, after the warm-up."""
        times, batches = [], self.batch_count
        for count in range(WARMUP + self.steps):
            start = time.perf_counter_ns()
            step(count % batches)
            times.append(time.perf_counter_ns() - start)
        return [nanoseconds / 1e9 for nanoseconds in times[WARMUP:]]

    def check(self, final: Rows, at: NDArray[np.int64] | slice = slice(None)) -> None:
        """Raises unless these are the rows after the warm-up and the timed steps."""
        self._compare(final, self._reference()[at])

    def _compare(self, final: Rows, want: Rows) -> None:
        # A rank sends the same sums again and again, so their rounding errors add up.
        tolerance = 2e-4 if self.wire == "float32" else 2e-2
        for i in range(0, len(want), 1 << 16):
            a, b = final[i : i + (1 << 16)], want[i : i + (1 << 16)]
            if not (np.abs(a - b) <= tolerance * (1 + np.abs(b).max(axis=1, keepdims=True))).all():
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


class Stream(Workload):
    """An empty table, and a fresh batch at every step. Keys come in at their second step."""

    EVICT_AFTER, SAMPLED = 50, 101

    @property
    def batch_count(self) -> int:
        return WARMUP + self.steps

    def settings(self) -> dict[str, Any]:
        optimizer = sw.Adagrad(LR, initial_accumulator=1.0)
        return {
            "optimizer": optimizer,
            "admission": sw.MinCount(2),
            "evict_after": self.EVICT_AFTER,
        }

    def fill(self, tables: list[sw.Table]) -> Callable[[], None]:
        """Only a sample of the keys is checked."""
        [table], drawn = tables, np.hstack([self.batches(rank) for rank in range(self.world)])
        sample = np.unique(drawn[drawn % self.SAMPLED == 0])
        keys = scatter(sample)
        initial = table.pull(keys)
        return lambda: self._compare(table.pull(keys), self._trained(drawn, sample, initial))

    def _trained(self, drawn: NDArray[np.int64], sample: NDArray[np.int64], initial: Rows) -> Rows:
        grads = np.vstack([self.grads(rank) for rank in range(self.world)]) / self.world
        rows, squares = initial.copy(), np.ones_like(initial)
        seen, last = np.zeros((2, len(sample)), int)
        for step, ids in enumerate(drawn):
            at = ids % self.SAMPLED == 0
            used, places = np.unique(np.searchsorted(sample, ids[at]), return_inverse=True)
            np.add.at(sums := np.zeros((len(used), self.dim)), places, grads[at])
            seen[used], last[used] = seen[used] + 1, step
            sums *= seen[used, None] >= 2
            squares[used] += sums**2
            rows[used] -= LR * sums / np.sqrt(squares[used])
            gone = last == step - self.EVICT_AFTER
            rows[gone], squares[gone], seen[gone] = initial[gone], 1, 0
        return rows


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
        Stream("stream", dim=16, world=2, rows=26_624, universe=10**9, skewed=True, steps=192),
    )
}
