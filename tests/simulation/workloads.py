"""A table's batches, and the judge of what is pulled from it and left in it."""

import random

import numpy as np

import stepwire as sw
from stepwire.client._local import LocalRows
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from stepwire.testing._reference import merge

KEYS = np.arange(9, dtype=np.uint64)
OPTIMIZERS = [
    sw.SGD(1),
    sw.Adagrad(1, 0.1),
    sw.RowwiseAdagrad(1),
    sw.Adam(),
    sw.GroupAdagrad(1, l21=0.01),
    sw.GroupAdam(l1=0.01),
]


class WrongRows(AssertionError):
    pass


def draw_keys(plan, rng, draw):
    return {
        (rank, batch): np.array(draw(range(len(KEYS)), k=rng.randint(0, 6)), np.uint64)
        for rank in range(plan.world)
        for epoch in range(plan.epochs)
        for batch in plan.batches(rank, epoch)
    }


class Training:
    """Gradients follow from the rows pulled, and one thread with no faults gives the right bits."""

    def __init__(self, plan, name):
        rng = random.Random(f"{name} {plan.seed}")
        self.name, self.reduce = name, rng.choice(["mean", "sum"])
        self.settings = TableSettings(
            dim=rng.randint(1, 5),
            optimizer=rng.choice(OPTIMIZERS),
            initializer=sw.Normal(1.0),
            partition="mod",
            admission=rng.choice([None, None, sw.MinCount(2), sw.Probability(0.5)]),
            evict_after=rng.choice([None, None, 2]),
        )
        self.keys = draw_keys(plan, rng, rng.choices)
        self._decay = 0 if plan.mode == "raw" else 1  # A raw session fixes its learning rate.
        self._steps = plan.epochs * max(plan.steps)
        self._serial = LocalRows(NativeStorage(None).open(name, self.settings), self.settings.dim)
        self._pulled = {}
        for step in range(self._steps):
            batches = []
            for rank in range(plan.world):
                if (keys := self.keys.get((rank, step))) is not None:
                    rows = self._pulled[rank, step] = self._serial.read(keys)
                    batches.append((keys, self.grads(rank, step, rows)))
            means = merge(batches, plan.world if self.reduce == "mean" else 1)
            grads = np.array([*means.values()], np.float32).reshape(-1, self.settings.dim)
            self._serial.train(np.array([*means], np.uint64), grads, self.rate(step))

    def rate(self, batch):
        return 0.3 / (self._decay * batch + 1)

    def grads(self, rank, batch, rows):
        noise = np.sin(np.arange(rows.size) + 7 * rank + batch).reshape(rows.shape)
        return rows + noise.astype(np.float32)

    def check_pull(self, rank, batch, rows, applied):
        if rows.tobytes() != self._pulled[rank, batch].tobytes():
            raise WrongRows(f"{self.name}: rank {rank}'s pull for step {batch} has other bits")

    def check_end(self, tables):
        digest = [
            sum(half) % 2**64 for half in zip(*(t.store.digest() for t in tables), strict=True)
        ]
        if digest != list(self._serial.store.digest()):
            raise WrongRows(f"{self.name} differs from the serial reference")
        if {table.steps.clock for table in tables} != {self._steps}:
            raise WrongRows(f"{self.name} has not had {self._steps} steps on every shard")


class Counting:
    """A rank's batch n adds 2 to the n to its own column, so each bit stands for one batch."""

    reduce = "sum"

    def __init__(self, plan, name):
        rng = random.Random(f"{name} {plan.seed}")
        self.name, self._adds = name, plan.mode == "geo"
        optimizer = rng.choice(OPTIMIZERS) if self._adds else sw.SGD(1)
        self.settings = TableSettings(plan.world, optimizer, sw.Zeros(), "mod")
        self.keys = draw_keys(plan, rng, rng.sample)
        self._totals = np.zeros((len(KEYS), plan.world), np.int64)
        for (rank, batch), keys in self.keys.items():
            self._totals[keys, rank] += 1 << batch

    def rate(self, batch):
        return 1.0

    def grads(self, rank, batch, rows):
        grads = np.zeros((len(self.keys[rank, batch]), self.settings.dim), np.float32)
        grads[:, rank] = 1 << batch if self._adds else -(1 << batch)
        return grads

    def check_pull(self, rank, batch, rows, applied):
        """For each rank, the batches before `applied[rank]` must be there."""
        seen, totals = rows.astype(np.int64), self._totals[self.keys[rank, batch]]
        due = totals & ((1 << np.array(applied)) - 1)
        if (seen & ~totals).any() or (due & ~seen).any():
            raise WrongRows(
                f"{self.name}: rank {rank}'s pull for batch {batch} gave {seen.tolist()}, where "
                f"{due.tolist()} are due and {totals.tolist()} is all"
            )

    def check_end(self, tables):
        seen = sum(LocalRows(table.store, self.settings.dim).read(KEYS) for table in tables)
        if (seen != self._totals).any():
            raise WrongRows(f"{self.name} ends with {seen.tolist()}, not {self._totals.tolist()}")
