import copy

import numpy as np
import pytest
import torch
from torch import nn

import stepwire as sw
from stepwire.client.sessions._sync import SyncSession
from stepwire.torch import Embedding, EmbeddingBag, Optimizer
from tests.torch.models import assert_one_step_is_equal

FLAT, OFFSETS = torch.tensor([1, 2, 2, 0, 5, 0, 9]), torch.tensor([0, 3, 3, 6])


@pytest.fixture
def table(client):
    return client.table("t", 3, optimizer=sw.SGD(1.0), initializer=sw.Normal(1.0))


def opened(module):
    """The first forward would read outside the session."""
    optimizer = Optimizer(module)
    assert optimizer.session_step == 0
    return optimizer


@pytest.fixture
def calls(monkeypatch):
    """The name and keys of each call that a session really makes."""
    seen = []

    def watch(name, real):
        def watched(session, given, *rest, **options):
            for each in given.values():
                seen.append((name, sorted((each[0] if name == "submit" else each).tolist())))
            if not given:
                seen.append((name, None))
            return real(session, given, *rest, **options)

        monkeypatch.setattr(SyncSession, name, watched)

    for name in ("pull", "prefetch", "submit"):
        watch(name, getattr(SyncSession, name))
    return seen


@pytest.mark.parametrize("padding", [None, 0, 7])
@pytest.mark.parametrize(
    "ids", [FLAT, FLAT[1:].view(2, 3).T, FLAT[1], FLAT[:0], FLAT.int(), FLAT * 0]
)
def test_embedding_is_as_its_namesake(table, ids, padding):
    assert_one_step_is_equal(Embedding(table, padding_idx=padding), ids)


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("last", "inputs"),
    [
        (False, (FLAT, OFFSETS)),
        (False, (FLAT.int(), OFFSETS.int())),
        (True, (FLAT, torch.tensor([0, 3, 3, 7]))),
        (False, (FLAT[1:].view(2, 3),)),
        (False, (FLAT * 0, OFFSETS)),
        (False, (FLAT[:0], OFFSETS * 0)),
    ],
)
def test_bag_is_as_its_namesake(table, mode, padding, last, inputs):
    bag = EmbeddingBag(table, mode=mode, include_last_offset=last, padding_idx=padding)
    assert_one_step_is_equal(bag, *inputs)


def test_per_sample_weights_count_and_get_gradients(table):
    bag, weights = EmbeddingBag(table, mode="sum"), torch.linspace(-1, 2, 7, requires_grad=True)
    slopes = [
        torch.autograd.grad(module(FLAT, OFFSETS, weights).square().sum(), weights)
        for module in (bag, bag.to_torch(10))
    ]
    torch.testing.assert_close(*slopes)
    assert_one_step_is_equal(bag, FLAT, OFFSETS, weights)


def test_strings_and_any_64_bit_id_are_keys(table):
    module, ids = Embedding(table, padding_idx=""), [["é", ""], [-1, 2**63]]
    before = table.pull(ids, missing="initial")
    with Optimizer(module) as optimizer:
        rows = module(ids)
        rows.sum().backward()
        optimizer.step()
    kept = np.array([[1, 0], [1, 1]], np.float32)[..., None]
    np.testing.assert_array_equal(rows.detach(), before * kept)
    np.testing.assert_array_equal(table.pull(ids, missing="zeros"), (before - 1) * kept)
    assert len(table) == 3


def test_each_id_travels_once_and_padding_gets_no_row(table, calls):
    module = Embedding(table, padding_idx=0)
    with opened(module) as optimizer:
        (module(FLAT).sum() + module(FLAT[:3]).sum()).backward()
        optimizer.step()
    assert calls == [("pull", [0, 1, 2, 5, 9]), ("pull", [1, 2]), ("submit", [1, 2, 5, 9])]


@pytest.mark.parametrize("quiet", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_recorded_changed_or_awaited(table, calls, quiet):
    module = Embedding(table)
    Optimizer(module, rank=0, world=2)  # Rank 1 never comes.
    with quiet():
        module.prefetch(FLAT)
        rows = module(FLAT)
    assert not rows.requires_grad
    assert (calls, len(table), table.step) == ([], 0, 0)
    assert table.session(world=3).step == 0  # A session of two would have refused this one.
    np.testing.assert_array_equal(rows, table.pull(FLAT, missing="initial"))


def test_a_frozen_module_is_not_trained_until_it_thaws(table):
    model = nn.Sequential(Embedding(table), nn.Linear(3, 1))
    with Optimizer(model) as optimizer:
        for thawed, rows in ((False, 0), (True, 5)):
            model[0].requires_grad_(thawed)
            model(FLAT).sum().backward()
            optimizer.step()
            assert len(table) == rows


@pytest.mark.parametrize("when", ["before the forward", "before the step", "after the step"])
def test_a_prefetch_replaces_the_pull_and_is_never_stale(table, calls, when):
    module = Embedding(table)
    expected = table.pull(FLAT, missing="initial") - (FLAT == 2).numpy()[:, None]

    def at(moment):
        if moment == when:
            module.prefetch(FLAT)

    with opened(module) as optimizer:
        at("before the forward")
        module(FLAT[1]).sum().backward()
        at("before the step")
        optimizer.step()
        at("after the step")
        np.testing.assert_array_equal(module(FLAT.clone()).detach(), expected)
    names = [name for name, _ in calls]
    assert names == ["prefetch"] * (when == "before the forward") + ["pull", "submit", "prefetch"]


def test_a_prefetch_serves_only_its_own_ids_and_expires(table, calls):
    module, ids = Embedding(table), FLAT.clone()
    with opened(module) as optimizer:
        module.prefetch(ids)
        ids += 1
        np.testing.assert_array_equal(module(ids).detach(), table.pull(ids, missing="initial"))
        for _ in range(3):
            optimizer.step()
    assert [name for name, _ in calls].count("prefetch") == 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_rows_take_the_models_dtype(table, dtype):
    model = nn.Sequential(Embedding(table), nn.Linear(3, 1)).to(dtype)
    with Optimizer(model) as optimizer:
        model(FLAT).sum().backward()
        optimizer.step()
        assert model[0](FLAT).dtype == dtype
    assert len(table) == 5


def test_the_state_has_no_rows_and_a_copy_shares_the_table(table):
    model = nn.Sequential(Embedding(table), nn.Linear(3, 1))
    Optimizer(model)
    model(FLAT).sum().backward()
    twin = copy.deepcopy(model)
    assert list(model.state_dict()) == ["0._remote.version", "1.weight", "1.bias"]
    twin.load_state_dict(model.state_dict())
    assert twin[0].table is table
    assert torch.equal(twin(FLAT), model(FLAT))


def test_mistakes_say_what_to_do(table):
    with pytest.raises(TypeError, match=r"client\.table"):
        Embedding(100)
    with pytest.raises(ValueError, match="'sum', 'mean' or 'max'"):
        EmbeddingBag(table, mode="median")
    with pytest.raises(TypeError, match=r"or strings, not torch\.float32"):
        Embedding(table)(FLAT.float())
    with pytest.raises(AttributeError, match=r"module\.table"):
        nn.init.zeros_(Embedding(table).weight)
