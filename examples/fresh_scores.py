"""Trains on a stream of ratings, while a second process scores with a follower's rows.

It prints how long a step takes to become readable there. The ratings are those of movielens.py.
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from movielens import FACTORS, Floats, Keys, auc, gradients, load, score

import stepwire as sw

BATCH, HELD_OUT = 256, 5000


def serve(leader: str, steps: int, keys: Keys) -> tuple[list[float], Floats]:
    """When each step was first seen, and the last scores. The follower could be on any host."""
    seen: list[float] = []
    url = f"{leader}-follower"
    with sw.Server(url, follow=leader), sw.connect(url) as client:
        table = client.table("movielens")
        while len(seen) < steps:
            step = table.step
            seen += [time.monotonic()] * (step - len(seen))
            table.pull(keys[:16])  # A request's worth of scoring.
            time.sleep(0.0002)
        return seen, score(table.pull(keys))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=100, help="steps a second")
    options = parser.parse_args()

    keys, liked = load()
    url, committed = f"shm://stream-{os.getpid()}", []
    with (
        sw.Server(url),
        sw.connect(url) as client,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        table = client.table("movielens", dim=1 + FACTORS, optimizer=sw.Adagrad(lr=0.1))
        process.submit(score, table.pull(keys[:1])).result()  # It has now imported everything.
        serving = process.submit(serve, url, options.steps, keys[:HELD_OUT])
        with table.session() as session:
            for step in range(options.steps):
                time.sleep(1 / options.rate)
                start = HELD_OUT + step * BATCH % (len(keys) - HELD_OUT)
                batch = slice(start, start + BATCH)
                session.commit(keys[batch], gradients(session.pull(keys[batch]), liked[batch]))
                committed.append(time.monotonic())
        seen, scores = serving.result()
        is_same = (scores == score(table.pull(keys[:HELD_OUT]))).all()
    median, p99 = np.percentile(np.subtract(seen, committed).clip(0), [50, 99]) * 1e3
    print(f"a step was readable on the follower after {median:.1f} ms; p99 {p99:.1f} ms")
    print(f"test AUC there {auc(scores, liked[:HELD_OUT]):.3f}; the leader's scores: {is_same}")


if __name__ == "__main__":
    main()
