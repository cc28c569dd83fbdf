"""Synchronous SGD in plain numpy float32, and ranks that train on seeded batches."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stepwire as sw

LR = 0.1
Array = NDArray[Any]


def merge(batches: Iterable[tuple[Array, Array]], divisor: int) -> dict[int, Array]:
    """Rule 10: unique keys in order of first appearance, and their gradients."""
    sums: dict[int, Array] = {}
    for keys, grads in batches:
        for key, grad in zip(np.asarray(keys).tolist(), grads, strict=True):
            sums[key] = sums.get(key, np.float32(0)) + grad
    return {key: total / np.float32(divisor) for key, total in sums.items()}


def rounded(values: Array, wire: str) -> Array:
    """bfloat16 has 8 significant bits, and float32's least exponent."""
    if wire == "float32":
        return values
    unit = 2.0 ** (np.maximum(np.frexp(values)[1], -125) - 8)
    result: Array = (np.rint(values / unit) * unit).astype(np.float32)
    return result


def merge_ranks(
    batches: Iterable[tuple[Array, Array]], divisor: int, wire: str = "float32"
) -> dict[int, Array]:
    """An opened session's merge: each rank's terms in row order, and then the ranks in order."""
    sums = [merge([each], 1) for each in batches]
    sent = [(np.array([*each], object), rounded(np.array([*each.values()]), wire)) for each in sums]
    return merge(sent, divisor)


def batch(
    rank: int, step: int, dim: int, rows: int = 40, universe: int = 50
) -> tuple[Array, Array]:
    rng = np.random.default_rng([rank, step])
    return rng.integers(0, universe, rows), rng.standard_normal((rows, dim), dtype=np.float32)


def make_table(client: sw.Client, dim: int = 5, name: str = "items", **settings: Any) -> sw.Table:
    return client.table(name, dim, optimizer=sw.SGD(LR), **settings)


def train(client: sw.Client, rank: int, world: int, steps: int, name: str = "items") -> None:
    """Gradients depend on the rows pulled, so a pull that is off by a step changes the result."""
    table = client.table(name)
    with table.session(rank, world) as session:
        for step in range(session.step, steps):
            keys, noise = batch(rank, step, table.dim)
            assert session.commit(keys, session.pull(keys) + noise) == step


def expected_rows(table: sw.Table, steps_by_rank: Sequence[int], wire: str = "float32") -> Array:
    """Returns what train() must give for keys 0 to 49, if called before the training."""
    rows = table.pull(np.arange(50))
    for step in range(max(steps_by_rank)):
        ranks = [rank for rank, steps in enumerate(steps_by_rank) if step < steps]
        drawn = [batch(rank, step, table.dim) for rank in ranks]
        given = [(keys, rounded(rows[keys], wire) + noise) for keys, noise in drawn]
        merged = merge_ranks(given, len(steps_by_rank), wire)
        for key, grad in merged.items():
            rows[key] -= np.float32(LR) * grad
    return rows


def assert_same_bits(got: Array, want: Array) -> None:
    assert got.dtype == want.dtype == np.float32
    np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32), strict=True)


def assert_rows(table: sw.Table, want: Array) -> None:
    assert_same_bits(table.pull(np.arange(len(want))), want)
