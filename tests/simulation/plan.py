"""What a seed decides before its run starts: the job, the servers, and how much goes wrong."""

import random
from dataclasses import dataclass

MODES = ["sync", "async", "sync", "half_async", "sync", "geo", "sync", "raw", "sync", "sync"]
WORLD_MAX = 3

_NETWORK_FAULTS = ["cut", "cut", "crash", "tear", "tear", "compact", "pause", "chores"]
_RANK_FAULTS = ["takeover", "death", "death"]
_SYNC_FAULTS = ["leave", "restart", "resize", "abort", "overflow", "greed", "save", "ambush"]


@dataclass(frozen=True)
class Plan:
    seed: int
    mode: str
    shards: int
    tables: int
    world: int
    steps: tuple[int, ...]  # For each rank that there may ever be, in each epoch.
    epochs: int  # Each has a session of its own.
    span: int  # The most steps that one submit stands for.
    staleness: int | None
    chunk_bytes: int
    faults: tuple[str, ...]
    fault_chance: float  # At each event, until they are used up.
    wire: str
    aims_faults: bool  # Most are kept for moments when a step is on only some shards.

    def batches(self, rank, epoch):
        first = epoch * max(self.steps[: self.world])
        return range(first, first + self.steps[rank])


def draw(seed):
    rng = random.Random(f"plan {seed}")
    mode = MODES[seed % len(MODES)]
    epochs = 1 if mode == "raw" else rng.choice([1, 1, 1, 1, 2])
    kinds = _NETWORK_FAULTS.copy()
    if epochs == 1 and mode != "raw" and rng.random() < 0.9:
        kinds += _RANK_FAULTS + _SYNC_FAULTS * (mode == "sync")
    faults = tuple(rng.choices(rng.sample(kinds, rng.randint(2, len(kinds))), k=rng.randint(1, 16)))
    shards, tables = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 2, 2, 3])
    world = rng.choice([1, 2, 2, 3])
    steps = tuple(rng.randint(0, 8 // epochs) for _ in range(WORLD_MAX))
    if mode == "raw":
        shards, tables, steps = 1, 1, (max(steps),) * WORLD_MAX
    chunk_bytes = rng.choice([128, 192, 1 << 16]) if "greed" not in faults else 1 << 16
    # A guess at the run's length, so that the faults are spread over all of it.
    events = 8 * shards * (epochs * sum(steps[:world]) + (3 + tables) * (world + len(faults) / 4))
    aims_faults = shards > 1 and rng.random() < 0.6
    return Plan(
        seed=seed,
        mode=mode,
        shards=shards,
        tables=tables,
        world=world,
        steps=steps,
        epochs=epochs,
        span=rng.randint(1, 4),
        staleness=rng.choice([None, 0, 1, 3]) if mode == "async" else None,
        chunk_bytes=chunk_bytes,
        faults=faults,
        fault_chance=len(faults) / events / (4 if aims_faults else 1),
        aims_faults=aims_faults,
        # In bfloat16 a rank's sum that overflows never leaves it, so no shard would refuse.
        wire=rng.choice(
            ["float32", "float32" if "overflow" in faults or mode == "raw" else "bfloat16"]
        ),
    )
