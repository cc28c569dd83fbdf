"""What a seed decides before its run starts: the job, the servers, and how much goes wrong."""

import random
from dataclasses import dataclass

MODES = ["sync", "async", "sync", "half_async", "sync", "geo", "raw"]


@dataclass(frozen=True)
class Plan:
    seed: int
    mode: str
    shards: int
    tables: int
    steps: tuple[int, ...]  # For each rank, in each epoch.
    epochs: int  # Each has a session of its own.
    span: int  # The most steps that one submit stands for.
    staleness: int | None
    chunk_rows: int
    faults: tuple[str, ...]
    fault_chance: float  # At each event, until they are used up.

    @property
    def world(self):
        return len(self.steps)

    @property
    def promises_bits(self):
        """As docs/sessions.md has it."""
        replaced = {"takeover", "death", "abort"} & set(self.faults)
        return self.mode in ("sync", "raw") and (not replaced or self.shards == self.tables == 1)

    def batches(self, rank, epoch):
        first = epoch * max(self.steps)
        return range(first, first + self.steps[rank])


def draw(seed):
    rng = random.Random(f"plan {seed}")
    mode = MODES[seed % len(MODES)]
    staleness = rng.choice([None, 0, 1, 3]) if mode == "async" else None
    epochs = 1 if mode == "raw" else rng.choice([1, 1, 1, 2])
    kinds = ["cut", "cut", "crash", "tear", "tear", "fold", "pause"]
    if epochs == 1 and mode != "raw" and rng.random() < 0.7:
        kinds += ["takeover", "takeover", "death", "death"] + ["abort"] * (mode == "sync")
    kinds = rng.sample(kinds, rng.randint(2, len(kinds)))
    shards, tables = rng.choice([(1, 1), (1, 1), (1, 2), (2, 1), (2, 1), (3, 1), (2, 2), (3, 2)])
    if epochs > 1 and staleness is not None:
        tables = 1  # Two tables' counts could begin anew at different times, and lock two ranks.
    steps = tuple(rng.randint(0, 10 // epochs) for _ in range(rng.choice([1, 2, 2, 3, 3])))
    if mode == "raw":
        shards, tables, steps = 1, 1, (max(steps),) * len(steps)
    # A guess at the run's length, so that the faults are spread over all of it.
    events = 6 * shards * tables * epochs * (sum(steps) + 2 * len(steps))
    faults = tuple(rng.choices(kinds, k=rng.randint(1, 24)))
    return Plan(
        seed=seed,
        mode=mode,
        shards=shards,
        tables=tables,
        steps=steps,
        epochs=epochs,
        span=rng.randint(1, 4) if mode in ("async", "geo") else 1,
        staleness=staleness,
        chunk_rows=rng.choice([1, 3, 100]),
        faults=faults,
        fault_chance=len(faults) / events,
    )
