"""Starts a job again and again, with one or two ranks, and kills it at random moments.

Its arguments are a directory and the number of kills. It forks, so that torch is imported once.
"""

import functools
import multiprocessing
import random
import sys
import time
from collections import Counter
from pathlib import Path

import torch._dynamo  # noqa: F401
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import stepwire as sw
from stepwire.torch import Checkpoints, distribute
from tests.torch.models import assert_same_weights, batch, joined, make, train

FORK, FOLDER = multiprocessing.get_context("fork"), Path(sys.argv[1])


def joint(step):
    return joined(batch(step, 0), batch(step, 1))


@functools.cache
def original_after(steps):
    original, stock = make("Adagrad")
    train(original, stock, map(joint, range(steps)))
    return original


def run_rank(attempt, rank, world, steps, checked):
    store = f"file://{FOLDER}/store{attempt}"
    distributed.init_process_group("gloo", store, rank=rank, world_size=world)
    model, optimizer = distribute(*make("Adagrad"), sw.connect())
    ddp, checkpoints = DistributedDataParallel(model), Checkpoints(FOLDER / "run", model, optimizer)
    first = checkpoints.restore() or 0
    assert model.users.table.step == first
    assert_same_weights(model, original_after(first), 1e-3)
    distributed.barrier()
    checked.release()
    with optimizer:
        for step in range(first, first + steps):
            train(ddp, optimizer, [joint(step) if world == 1 else batch(step, rank)])
            if step % 2:
                checkpoints.save(step + 1, wait=step % 4 == 1)
    checkpoints.wait()
    assert_same_weights(model, original_after(first + steps), 1e-3)


def start(attempt, world, steps):
    checked = FORK.Semaphore(0)
    ranks = [
        FORK.Process(target=run_rank, args=(attempt, rank, world, steps, checked), daemon=True)
        for rank in range(world)
    ]
    for each in ranks:
        each.start()
    return ranks, checked


if __name__ == "__main__":
    rng, seen, kills = random.Random(0), Counter(), int(sys.argv[2])
    for attempt in range(kills):
        ranks, checked = start(attempt, rng.choice([1, 2]), 10_000)
        # The others are killed while they start, or restore.
        if attempt % 3:
            assert checked.acquire(timeout=60)
        time.sleep(rng.random() * 0.15)
        assert all(each.is_alive() for each in ranks)
        for each in rng.sample(ranks, len(ranks)):
            each.kill()
        for each in ranks:
            each.join()
        seen["in a save" if (FOLDER / "run" / ".draft").exists() else "elsewhere"] += 1
    ranks, _ = start(kills, 2, 3)
    for each in ranks:
        each.join(60)
        assert each.exitcode == 0
    print(*sorted(seen), sep=", ")
