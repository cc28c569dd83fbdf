"""Trains an embedding and a small dense network on Spark, to predict synthetic clicks.

spark-submit --master 'local[2]' examples/spark_clicks.py --mode async --update epoch
"""

import argparse
import contextlib
import functools
import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyspark.sql import SparkSession

import stepwire as sw
from stepwire.spark import Batches, Stats, run

Floats = NDArray[np.float32]
DIM, HIDDEN, LR = 4, 16, 0.2
# An epoch's update is one step, so it takes more of them.
EPOCHS = {"batch": 3, "epoch": 40}


def clicks(spark: SparkSession, start: int, end: int) -> Any:
    """A user clicks on the items of their own kind, which no sum of two weights can express."""
    pairs = spark.range(start, end).selectExpr(
        "pmod(hash(id, 1), 100) as user", "1000000 + pmod(hash(id, 2), 40) as item"
    )
    return pairs.selectExpr("user", "item", "cast(user % 2 = item % 2 as float) as click")


def forward(rows: Floats, first: Floats, second: Floats) -> tuple[Floats, Floats, Floats]:
    inputs = rows.reshape(len(rows), 2 * DIM)
    hidden = np.maximum(inputs @ first, 0)
    return inputs, hidden, 0.5 + 0.5 * np.tanh(hidden @ second / 2)


def gradients(rows: Floats, first: Floats, second: Floats, labels: Floats) -> list[Floats]:
    """Of the mean log loss, by each of the three."""
    inputs, hidden, predicted = forward(rows, first, second)
    error = (predicted - labels) / len(labels)
    behind = np.outer(error, second) * (hidden > 0)
    return [(behind @ first.T).reshape(rows.shape), inputs.T @ behind, hidden.T @ error]


def train(
    batches: Batches, client: sw.Client, rank: int, world: int, *, mode: str, update: str
) -> None:
    how = sw.Sync() if mode == "sync" else sw.Async(staleness=2)
    with contextlib.ExitStack() as stack:
        embedding = stack.enter_context(client.table("embedding").session(rank, world, mode=how))
        layers = [
            stack.enter_context(client.dense(name).session(rank, world, mode=how))
            for name in ("first", "second")
        ]

        def step(frames: Iterable[Any]) -> None:
            """Commits the sum of these batches' gradients."""
            first, second = (layer.pull() for layer in layers)
            keys, by_row = [np.empty((0, 2), np.int64)], [np.empty((0, 2, DIM), np.float32)]
            sums = [np.zeros_like(first), np.zeros_like(second)]
            for frame in frames:
                keys.append(frame[["user", "item"]].to_numpy())
                rows = embedding.pull(keys[-1])
                sparse, *dense = gradients(rows, first, second, frame["click"].to_numpy())
                by_row.append(sparse)
                sums = [total + grad for total, grad in zip(sums, dense, strict=True)]
            embedding.commit(np.concatenate(keys), np.concatenate(by_row))
            for layer, total in zip(layers, sums, strict=True):
                layer.commit(total)

        for frames in batches.by_epoch() if update == "epoch" else ([each] for each in batches):
            step(frames)


def experiment(spark: SparkSession, world: int, mode: str, update: str) -> tuple[float, int, Stats]:
    """Returns the accuracy on new rows, the steps that the embedding took, and the run's counts."""
    host, token = spark.sparkContext.getConf().get("spark.driver.host"), secrets.token_hex()
    with (
        sw.Server(f"tcp://{host}:0", token=token) as server,
        sw.connect(server.urls, token=token) as client,
    ):
        random, optimizer = np.random.default_rng(0), sw.Adagrad(LR)
        table = client.table("embedding", DIM, optimizer=optimizer, initializer=sw.Normal(0.1))
        first = client.dense("first", random.normal(0, 0.5, (2 * DIM, HIDDEN)), optimizer=optimizer)
        second = client.dense("second", random.normal(0, 0.5, HIDDEN), optimizer=optimizer)
        results = run(
            clicks(spark, 0, 10_000),
            functools.partial(train, mode=mode, update=update),
            server,
            token=token,
            world=world,
            epochs=EPOCHS[update],
            scheme="disjoint_random",
        )
        test = np.array(clicks(spark, 10_000, 12_000).collect())
        rows = table.pull(test[:, :2].astype(np.int64))
        predicted = forward(rows, first.pull(), second.pull())[2]
        return float(np.mean((predicted > 0.5) == test[:, 2])), table.step, results.stats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--world", type=int, default=2)
    parser.add_argument("--mode", choices=["sync", "async"], default="sync")
    parser.add_argument("--update", choices=list(EPOCHS), default="batch")
    options = parser.parse_args()
    with SparkSession.builder.appName("stepwire clicks").getOrCreate() as spark:
        accuracy, steps, stats = experiment(spark, options.world, options.mode, options.update)
    print(f"test accuracy {accuracy:.3f} after {steps:,} steps\n{stats}")


if __name__ == "__main__":
    main()
