"""Records what synchronous ranks send and are told, and judges it against a serial run.

No two batches are alike, even a dead rank's and its successor's. Each adds to a key of its own on
every shard of a table called the ledger, which so shows what was committed in the end.
"""

import random
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

import stepwire as sw
from stepwire.client.sessions._local import LocalRows, LocalSteps
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from stepwire.testing._reference import merge, merge_ranks, rounded

KEY_COUNT = 9
OPTIMIZERS = [
    sw.SGD(1),
    sw.Adagrad(1, 0.1),
    sw.RowwiseAdagrad(1),
    sw.Adam(),
    sw.AdamW(),
    sw.GroupAdagrad(1, l21=0.01),
    sw.GroupAdam(l1=0.01),
]


class WrongRows(AssertionError):
    pass


def draw_settings(rng):
    return TableSettings(
        dim=rng.randint(1, 5),
        optimizer=rng.choice(OPTIMIZERS),
        initializer=sw.Normal(1.0),
        partition=rng.choice(["mod", "hash"]),
        admission=rng.choice([None, None, sw.MinCount(2), sw.Probability(0.5)]),
        evict_after=rng.choice([None, None, 2]),
    )


@dataclass
class Batch:
    step: int
    rank: int
    divisor: int
    arrays: dict  # The keys and gradients of each table that it is for.
    rates: dict
    is_acknowledged: bool = False


class History:
    def __init__(self, plan):
        rng = random.Random(f"tables {plan.seed}")
        self.reduce = rng.choice(["mean", "sum"])
        self.settings = {f"table {n}": draw_settings(rng) for n in range(plan.tables)}
        # A session's first table by name leads it, and the ledger is sometimes that one.
        self.ledger = rng.choice(["a ledger", "the ledger"]) if plan.mode == "sync" else None
        if self.ledger:
            self.settings[self.ledger] = TableSettings(1, sw.SGD(1), sw.Zeros(), "mod")
        self.batches = []
        self._shards, self._wire = plan.shards, plan.wire
        self._merge = merge if plan.mode == "raw" else partial(merge_ranks, wire=plan.wire)
        self._pulls, self._saves = defaultdict(list), defaultdict(list)

    def add_batch(self, step, rank, world, arrays, rates):
        if self.ledger:
            marks = np.arange(self._shards, dtype=np.uint64) + len(self.batches) * self._shards
            arrays[self.ledger] = marks, np.ones((self._shards, 1), np.float32)
        divisor = world if self.reduce == "mean" else 1
        self.batches.append(batch := Batch(step, rank, divisor, arrays, rates))
        return batch

    def add_pull(self, who, step, keys, rows):
        self._pulls[step].append((who, keys, rows))

    def add_save(self, tables):
        [step] = [table.clock for table in tables if table.name == self.ledger] or [0]
        self._saves[step].append({table.name: table.store.digest() for table in tables})

    def check(self, shards):
        """Returns the step and rank of each batch that was committed."""
        steps = defaultdict(dict)
        for batch in self._committed(shards):
            if steps[batch.step].setdefault(batch.rank, batch) is not batch and self.ledger:
                raise WrongRows(f"step {batch.step} has two batches of rank {batch.rank}")
        storage = NativeStorage(None)
        serial = {
            name: LocalRows(storage.open(name, settings), settings.dim)
            for name, settings in self.settings.items()
        }
        for step in range(len(steps)):
            self._check_readers(step, serial)
            if step not in steps:
                raise WrongRows(f"step {step} has no batch, and later ones have")
            _train(serial, [batch for _, batch in sorted(steps[step].items())], self._merge)
        self._check_readers(len(steps), serial)
        if self._pulls or self._saves:
            raise WrongRows("a pull or a save has seen a step that is not there in the end")
        for name, rows in serial.items():
            _check_table(name, rows, [shard.table(name) for shard in shards])
        return {(step, rank) for step, ranks in steps.items() for rank in ranks}

    def _committed(self, shards):
        for batch in self.batches:
            found = [True]
            if self.ledger:
                marks = batch.arrays[self.ledger][0]
                stores = [LocalRows(shard.table(self.ledger).store, 1) for shard in shards]
                found = [not store.lacks(marks).all() for store in stores]
            if not all(found) and (any(found) or batch.is_acknowledged):
                raise WrongRows(f"the shards that have {batch} are {found}")
            if all(found):
                yield batch

    def _check_readers(self, step, serial):
        for who, keys, pulled in self._pulls.pop(step, ()):
            for name, rows in pulled.items():
                if rows.tobytes() != rounded(serial[name].read(keys[name]), self._wire).tobytes():
                    raise WrongRows(f"{name}: the pull of {who} for step {step} has other bits")
        for digests in self._saves.pop(step, ()):
            for name, digest in digests.items():
                if digest != serial[name].store.digest():
                    raise WrongRows(f"{name}: a save at step {step} has other bits")


def _train(serial, batches, merged):
    for name, rows in serial.items():
        if given := [batch.arrays[name] for batch in batches if name in batch.arrays]:
            means = merged(given, batches[0].divisor)
            grads = np.array([*means.values()], np.float32).reshape(-1, given[0][1].shape[1])
            keys = np.array([*means], np.uint64)
            LocalSteps().train([(name, rows, keys, grads, batches[0].rates[name])])


def _check_table(name, serial, tables):
    digests = [table.store.digest() for table in tables]
    if tuple(sum(half) % 2**64 for half in zip(*digests, strict=True)) != serial.store.digest():
        raise WrongRows(f"{name} differs from the serial run")
    if {table.steps.clock - table.steps.skipped for table in tables} != {serial.steps}:
        raise WrongRows(f"{name} has not had {serial.steps} steps on every shard")
