"""Plots test AUC on MovieLens against the share of rows that GroupAdagrad's `l21` zeroes.

The data and the model are those of movielens.py.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from movielens import BATCH, FACTORS, Floats, Keys, auc, gradients, load, score
from tqdm import tqdm

import stepwire as sw

PENALTIES = [0, 0.3, 1, 2, 4, 8, 16, 32]
EPOCHS = 6


def train(l21: float, keys: Keys, liked: Floats) -> tuple[float, float]:
    """The share of rows that are all zeros, and the test AUC."""
    split = int(0.8 * len(keys))
    with sw.connect("local://") as client:
        table = client.table("movielens", 1 + FACTORS, optimizer=sw.GroupAdagrad(0.1, l21=l21))
        with table.session() as session:
            for start in [*range(0, split, BATCH)] * EPOCHS:
                batch = slice(start, min(start + BATCH, split))
                session.commit(keys[batch], gradients(session.pull(keys[batch]), liked[batch]))
        zeroed = sum(np.count_nonzero(~rows.any(axis=1)) for _, rows in table.batches())
        return int(zeroed) / len(table), auc(score(table.pull(keys[split:])), liked[split:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="group_lasso.png", help="the picture to write")
    output = parser.parse_args().output

    keys, liked = load()
    points = [train(l21, keys, liked) for l21 in tqdm(PENALTIES, unit="model")]
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*points, strict=True), marker="o")
    for l21, (share, quality) in zip(PENALTIES, points, strict=True):
        print(f"l21 {l21:<4}  zeroed {share:6.1%}  test AUC {quality:.4f}")
        axes.annotate(f"{l21}", (share, quality), (4, 5), textcoords="offset points")
    axes.set(xlabel="rows zeroed", ylabel="test AUC", title="GroupAdagrad on MovieLens, by l21")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(0.06, 0.12)
    figure.savefig(output)
    print(f"wrote {output}")


if __name__ == "__main__":
    main()
