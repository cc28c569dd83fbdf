"""Each optimizer against its oracle, under a learning rate schedule and with empty steps."""

from functools import partial

import msgspec
import numpy as np
import pytest
import torch

import stepwire as sw
from stepwire.testing._reference import assert_same_bits, batch, merge

DIM, KEYS = 19, np.arange(50)


def steps():
    """Key 49 first appears late, which tells a row's first update from the table's."""
    for step in range(40):
        keys, grads = batch(0, step, DIM, rows=0 if step % 7 == 3 else 20, universe=49)
        keys[:1] = 49 if step >= 25 else keys[:1]
        yield keys, grads, 0.05 * 0.95**step


def train(client, optimizer):
    """The rows before and after."""
    table = client.table("items", DIM, optimizer=optimizer, initializer=sw.Normal(0.3))
    initial = table.pull(KEYS, missing="initial")
    with table.session() as session:
        for keys, grads, lr in steps():
            session.commit(keys, grads, lr=lr)
    assert len(table) == len(KEYS)
    return initial, table.pull(KEYS)


def test_sgd_equals_numpy_bit_for_bit(client):
    want, got = train(client, sw.SGD(1))
    for keys, grads, lr in steps():
        for key, grad in merge([(keys, grads)], 1).items():
            want[key] -= np.float32(lr) * grad
    assert_same_bits(got, want)


ADAGRAD = {"initial_accumulator_value": 0.1, "eps": 0}
ADAM = {"betas": (0.8, 0.95), "eps": 1e-3}


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (sw.Adagrad(1), torch.optim.Adagrad, {}),
        (sw.Adagrad(1, 0.1, 0), torch.optim.Adagrad, ADAGRAD),
        (sw.Adam(), torch.optim.SparseAdam, {}),
        (sw.Adam(**ADAM), torch.optim.SparseAdam, ADAM),
        (sw.GroupAdagrad(1), torch.optim.Adagrad, {}),
        (sw.GroupAdagrad(1, 0.1, 0), torch.optim.Adagrad, ADAGRAD),
        (sw.GroupAdam(), torch.optim.SparseAdam, {}),
        (sw.GroupAdam(**ADAM), torch.optim.SparseAdam, ADAM),
    ],
    ids=repr,
)
def test_against_torch(client, ours, theirs, options):
    initial, got = train(client, ours)
    weights = torch.nn.Parameter(torch.tensor(initial, dtype=torch.float64))
    optimizer = theirs([weights], **options)
    with torch.sparse.check_sparse_tensor_invariants():
        for keys, grads, lr in steps():
            optimizer.param_groups[0]["lr"] = lr
            values = torch.tensor(grads, dtype=torch.float64)
            weights.grad = torch.sparse_coo_tensor(torch.tensor(keys[None]), values, weights.shape)
            optimizer.step()
    np.testing.assert_allclose(got, weights.detach(), atol=3e-6)
    assert np.abs(got - initial).mean() > 0.01


@pytest.mark.parametrize("decay", [0, 0.4])
def test_rowwise_adagrad_follows_fbgemms_rule(client, decay):
    initial, got = train(client, sw.RowwiseAdagrad(1, weight_decay=decay))
    want, accumulators = initial.astype(np.float64), np.zeros(len(KEYS))
    for keys, grads, lr in steps():
        for key, grad in merge([(keys, grads.astype(np.float64))], 1).items():
            grad += decay * want[key]
            accumulators[key] += np.mean(grad**2)
            want[key] -= lr * grad / (np.sqrt(accumulators[key]) + 1e-8)
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (sw.SGD, torch.optim.SGD, {}),
        (sw.Adagrad, torch.optim.Adagrad, {}),
        (sw.AdamW, torch.optim.AdamW, ADAM),
        (sw.Adam, torch.optim.Adam, {"eps": 1e-20}),  # The two add it at different points.
        (partial(sw.Adam, late_eps=True), torch.optim.Adam, ADAM),
    ],
)
def test_decay_is_torchs_for_the_rows_of_a_step(client, ours, theirs, options):
    initial, got = train(client, ours(1, weight_decay=0.4, **options))
    rows = [torch.nn.Parameter(torch.tensor(row, dtype=torch.float64)) for row in initial]
    optimizer = theirs(rows, weight_decay=0.4, **options)
    for step, (keys, grads, lr) in enumerate(steps()):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = lr
        for key, grad in merge([(keys, grads.astype(np.float64))], 1).items():
            row = rows[key]
            row.grad = torch.tensor(grad)
            if theirs in (torch.optim.Adam, torch.optim.AdamW):  # They count the table's steps.
                fresh = {"exp_avg": torch.zeros_like(row), "exp_avg_sq": torch.zeros_like(row)}
                optimizer.state[row] = (
                    fresh | optimizer.state[row] | {"step": torch.tensor(step * 1.0)}
                )
        optimizer.step()
    np.testing.assert_allclose(got, torch.stack(rows).detach(), atol=3e-6)


@pytest.mark.parametrize("beta", [0, 1])
def test_ftrl_is_the_algorithm_of_mcmahan_et_al(client, beta):
    alpha, l1, l2 = 0.3, 2.0, 0.7
    table = client.table("t", DIM, optimizer=sw.Ftrl(alpha, l1, l2, beta), initializer=sw.Zeros())
    w, z, n = np.zeros((3, len(KEYS), DIM))
    with table.session() as session:
        for keys, grads, _ in steps():
            grads[:, 0] = 0
            session.commit(keys, grads)
            for i, g in merge([(keys, grads.astype(np.float64))], 1).items():
                z[i] += g - (np.sqrt(n[i] + g**2) - np.sqrt(n[i])) / alpha * w[i]
                n[i] += g**2
                shrunk = np.where(np.abs(z[i]) > l1, z[i] - np.sign(z[i]) * l1, 0)
                w[i] = -shrunk / ((beta + np.sqrt(n[i])) / alpha + l2)
    np.testing.assert_allclose(table.pull(KEYS), w, atol=3e-6)
    assert 0.2 < (w == 0).mean() < 0.8


def test_assigned_slots_carry_an_optimizers_state_and_outlast_a_restart(running):
    with running() as client:
        table = client.table("t", 2, optimizer=sw.Adagrad(1, eps=1e-20))
        table.assign([7], [[1, 1]], slots=[[9, 0]])
        with pytest.raises(ValueError, match=r"slots must have shape \(1, 2\)"):
            table.assign([7], [[1, 1]], slots=[[9]])
    with running() as client, client.table("t").session() as session:
        session.commit([7], [[4, 4]])
        np.testing.assert_allclose(session.pull(7), [1 - 4 / 5, 0], atol=1e-7)


def test_an_assign_can_keep_the_slots(running):
    with running() as client:
        table = client.table("t", 2, optimizer=sw.Adagrad(1, eps=1e-20))
        table.assign([7], [[0, 0]], slots=[[9, 0]])
        table.assign([7, 8], np.ones((2, 2)), slots="keep")
        with pytest.raises(ValueError, match="an array or 'keep'"):
            table.assign([7], [[5, 5]], slots="same")
        with pytest.raises(ValueError, match="Ftrl computes each row from its slots"):
            client.table("f", 2, optimizer=sw.Ftrl(1)).assign([7], [[5, 5]], slots="keep")
    with running() as client, client.table("t").session() as session:
        session.commit([7, 8], np.full((2, 2), 4.0))
        np.testing.assert_allclose(session.pull([7, 8]), [[1 - 4 / 5, 0], [0, 0]], atol=1e-7)


def group_lasso(how, initial):
    """The manual's formulas in float64. Also counts the rows that came back from zero."""
    w, comebacks = initial.astype(np.float64), 0
    m, z, r_before = np.zeros_like(w), np.zeros_like(w), np.zeros_like(w)
    v = np.full_like(w, getattr(how, "initial_accumulator", 0))
    for t, (keys, grads, lr) in enumerate(steps(), start=1):
        for k, g in merge([(keys, grads.astype(np.float64))], 1).items():
            if isinstance(how, sw.GroupAdam):
                beta1, beta2 = how.betas
                m[k], v[k] = beta1 * m[k] + (1 - beta1) * g, beta2 * v[k] + (1 - beta2) * g**2
                push = np.sqrt(1 - beta2**t) / (1 - beta1**t) * m[k]
            else:
                v[k], push = v[k] + g**2, g
            r = np.sqrt(v[k]) + how.eps
            z[k] += lr * push - (r - r_before[k]) * w[k]
            r_before[k] = r
            s = -np.sign(z[k]) * np.maximum(np.abs(z[k]) - lr * how.l1, 0)
            norm, threshold = np.linalg.norm(s), lr * how.l21 * np.sqrt(DIM)
            comebacks += norm > threshold and not w[k].any()
            w[k] = 0 if norm <= threshold else (1 - threshold / norm) * s / (r + 2 * lr * how.l2)
    return w, comebacks


@pytest.mark.parametrize(
    "optimizer",
    [sw.GroupAdagrad(1, 0.1, l1=4, l2=2, l21=17), sw.GroupAdam(l1=0.3, l2=0.3, l21=1.2)],
    ids=repr,
)
def test_the_group_penalties_follow_the_formulas(client, optimizer):
    initial, got = train(client, optimizer)
    want, comebacks = group_lasso(optimizer, initial)
    np.testing.assert_allclose(got, want, atol=3e-6)
    zeroed = ~want.any(axis=1)
    assert 0 < zeroed.sum() < len(KEYS)
    assert comebacks > 0
    assert (want[~zeroed] == 0).any()
    assert not got.view(np.uint32)[want == 0].any()


@pytest.mark.parametrize(
    "optimizer", [sw.GroupAdagrad(0.1), sw.GroupAdam(0.1), sw.Adam(0.1)], ids=repr
)
def test_an_assigned_row_is_as_a_new_one(client, optimizer):
    new = client.table("new", DIM, optimizer=optimizer, initializer=sw.Constant(0.5))
    used = client.table("used", DIM, optimizer=optimizer)
    with new.session() as first, used.session() as second:
        first.commit([], [])
        second.commit(*batch(0, 0, DIM))
        used.assign(KEYS, np.full((len(KEYS), DIM), 0.5))
        for session in (first, second):
            session.commit(KEYS, batch(0, 1, DIM, rows=len(KEYS))[1])
    assert used.digest() == new.digest()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (sw.SGD, {"lr": -1}),
        (sw.SGD, {"lr": float("nan")}),
        (sw.SGD, {"lr": 1e39}),
        (sw.SGD, {"lr": "0.1"}),
        (sw.SGD, {"lr": 0.1, "momentum": 0.9}),
        (sw.Adagrad, {"lr": 0.1, "eps": 0}),
        (sw.RowwiseAdagrad, {"lr": 0.1, "eps": 0}),
        (sw.Adam, {"betas": (0.9, 1.0)}),
        (sw.Adam, {"betas": (0.9,)}),
        (sw.GroupAdam, {"l21": -1}),
        (sw.GroupAdagrad, {"lr": 0.1, "l1": float("inf")}),
        (sw.Uniform, {"low": 1, "high": 0}),
        (sw.Normal, {"std": -1}),
        (sw.Normal, {"seed": 1.5}),
        (sw.Constant, {"value": float("nan")}),
        (sw.MinCount, {"n": 0}),
        (sw.Probability, {"p": 0}),
        (sw.Probability, {"p": 1.5}),
    ],
)
def test_impossible_settings_are_refused_by_name(kind, arguments):
    with pytest.raises((ValueError, TypeError), match=list(arguments)[-1]):
        kind(**arguments)


def test_settings_take_numpy_numbers():
    optimizer = sw.Adam(np.float32(0.5), np.array([0.5, 0.25]))
    assert msgspec.json.decode(msgspec.json.encode(optimizer), type=sw.Adam) == sw.Adam(
        0.5, (0.5, 0.25)
    )
