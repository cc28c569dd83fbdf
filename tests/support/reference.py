"""Synchronous SGD in plain numpy float32, and ranks that train on seeded batches."""

import numpy as np

import stepwire as sw

LR = 0.1


def merge(batches, divisor):
    """Rule 10: unique keys in order of first appearance, and their gradients."""
    sums = {}
    for keys, grads in batches:
        for key, grad in zip(np.asarray(keys).tolist(), grads, strict=True):
            sums[key] = sums.get(key, np.float32(0)) + grad
    return {key: total / np.float32(divisor) for key, total in sums.items()}


def batch(rank, step, dim, rows=40, universe=50):
    rng = np.random.default_rng([rank, step])
    return rng.integers(0, universe, rows), rng.standard_normal((rows, dim), dtype=np.float32)


def make_table(client, dim=5, name="items", **settings):
    return client.table(name, dim, optimizer=sw.SGD(LR), **settings)


def train(client, rank, world, steps, name="items"):
    """Gradients depend on the rows pulled, so a pull that is off by a step changes the result."""
    table = client.table(name)
    with table.session(rank, world) as session:
        for step in range(session.step, steps):
            keys, noise = batch(rank, step, table.dim)
            assert session.commit(keys, session.pull(keys) + noise) == step


def expected_rows(table, steps_by_rank):
    """What train() must give, for keys 0 to 49. Call it before the training."""
    rows = table.pull(np.arange(50), missing="initial")
    for step in range(max(steps_by_rank)):
        ranks = [rank for rank, steps in enumerate(steps_by_rank) if step < steps]
        drawn = [batch(rank, step, table.dim) for rank in ranks]
        merged = merge([(keys, rows[keys] + noise) for keys, noise in drawn], len(steps_by_rank))
        for key, grad in merged.items():
            rows[key] -= np.float32(LR) * grad
    return rows


def assert_same_bits(got, want):
    assert got.dtype == want.dtype == np.float32
    np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32), strict=True)


def assert_rows(table, want):
    assert_same_bits(table.pull(np.arange(len(want)), missing="initial"), want)
