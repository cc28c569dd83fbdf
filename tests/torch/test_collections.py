"""Collections, by hand and converted, against TorchRec's own."""

import copy
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch
import torchrec
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad, warmup

import stepwire as sw
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.sessions._sync import SyncSession
from stepwire.torch import (
    Embedding,
    EmbeddingBagCollection,
    EmbeddingCollection,
    Optimizer,
    distribute,
    lookahead,
    prefetch,
)
from tests.torch.test_optimizer import saved

ROWS, FEATURES = 12, ["unused", "c", "a", "b"]


class Model(nn.Module):
    def __init__(self, kind="sum", device=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.kind, dims = kind, (4, 4) if kind == "rows" else (16, 131)
        config = EmbeddingConfig if kind == "rows" else EmbeddingBagConfig
        tables = [
            config(ROWS, dim, name, feature_names=features, **options)
            for name, dim, features in zip("xy", dims, (["a", "b"], ["c", "a"]), strict=True)
        ]
        if kind == "mean":
            tables[1].pooling = PoolingType.MEAN
        if kind == "rows":
            self.sparse = torchrec.EmbeddingCollection(tables, device, need_indices=True)
        else:
            self.sparse = torchrec.EmbeddingBagCollection(tables, kind == "weighted", device)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, features):
        if self.kind != "weighted":
            features._weights = None
        found = self.sparse(features)
        if self.kind == "rows":
            values = torch.cat([each.values() * each.weights()[:, None] for each in found.values()])
        else:
            values = found.values()
        ramp = torch.linspace(-1, 1, values.numel()).view_as(values)
        return (values * self.scale - ramp).square().mean() * 10


def features(step, size=5):
    random = torch.Generator().manual_seed(step)
    lengths = torch.randint(4, (len(FEATURES) * size,), generator=random, dtype=torch.int32)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=random)
    return KeyedJaggedTensor(FEATURES, ids, torch.rand(len(ids), generator=random), lengths)


def train(model, optimizer, steps=range(6)):
    for step in steps:
        optimizer.zero_grad()
        model(features(step)).backward()
        optimizer.step()


def weights(model):
    members = getattr(model.sparse, "embedding_bags", None) or model.sparse.embeddings
    plain = [each.to_torch(ROWS) if hasattr(each, "table") else each for each in members.values()]
    return [model.scale, *(each.weight for each in plain)]


def assert_same(client, build, program=train, **options):
    """`build` gives a model and its optimizer."""
    program(*(original := build()))
    model, optimizer = distribute(*build(), client, **options)
    with optimizer:
        program(model, optimizer)
    torch.testing.assert_close(weights(model), weights(original[0]), atol=2e-5, rtol=2e-5)
    return model


def with_optimizer(kind="sum"):
    model = Model(kind)
    return model, optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.01)


@pytest.fixture
def messages(monkeypatch):
    """The calls that go to the servers for rows, in and outside a session."""
    seen = []

    def watch(kind, name, label):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, **k: seen.append(label(a)) or real(*a, **k))

    watch(SyncSession, "pull", lambda _: "pull")
    watch(SyncSession, "prefetch", lambda _: "prefetch")
    watch(SyncSession, "submit", lambda _: "submit")
    watch(Cluster, "finish", lambda given: given[2])
    return lambda: [each for each in seen if each in ("pull", "prefetch", "submit", "a pull")]


@pytest.mark.parametrize("kind", ["sum", "mean", "weighted", "rows"])
def test_a_converted_collection_gives_and_learns_the_same(client, kind, messages):
    model = assert_same(client, partial(with_optimizer, kind))
    assert messages()[:12] == ["a pull", "submit", *["pull", "submit"] * 5]
    assert isinstance(model.sparse, EmbeddingCollection | EmbeddingBagCollection)
    folder = "embeddings" if kind == "rows" else "embedding_bags"
    assert client.table(f"sparse.{folder}.x.weight").step == 6


@pytest.mark.parametrize("kind", ["mean", "rows"])
@pytest.mark.parametrize("size", [1, 5])
def test_the_outputs_have_torchrecs_keys_and_lengths(client, kind, size, messages):
    original, model = Model(kind), Model(kind)
    distribute(model, optim.SGD(model.parameters(), 0.1), client)
    given, before = features(1, size), len(messages())
    given._weights = None
    with torch.no_grad():
        expected = original.sparse(given)
        for found in (model.sparse(given), model.sparse(given.to_dict())):
            if kind == "mean":
                assert (found.keys(), found.length_per_key()) == (
                    expected.keys(),
                    [16, 16, 131, 131],
                )
                torch.testing.assert_close(found.values(), expected.values())
                continue
            assert list(found) == list(expected) == ["a@x", "b", "c", "a@y"]
            for name, each in expected.items():
                for part in ("values", "lengths", "weights"):
                    torch.testing.assert_close(getattr(found[name], part)(), getattr(each, part)())
    assert messages()[before:] == ["a pull"] * 2


def test_weights_of_ids_get_their_gradient(client):
    slopes = []

    def program(model, optimizer):
        given = features(0)
        given.weights().requires_grad_()
        model(given).backward()
        optimizer.step()
        slopes.append(given.weights().grad)

    assert_same(client, partial(with_optimizer, "weighted"), program)
    torch.testing.assert_close(*slopes)


def freezes_one_table(model, optimizer):
    for step, thawed in enumerate([False, True, False]):
        model.sparse.embedding_bags["x"].requires_grad_(thawed)
        train(model, optimizer, [step])
    model.requires_grad_(False).sparse.embedding_bags["y"].requires_grad_(True)
    train(model, optimizer, [3])


def hooks_and_changes_a_member(model, optimizer):
    bags = model.sparse.embedding_bags
    with bags["x"].register_forward_hook(lambda _, __, pooled: 2 * pooled):
        train(model, optimizer, [0])
    bags["y"].mode = "mean"
    train(model, optimizer, [1])


def accumulates_and_clips(model, optimizer):
    for step in range(3):
        model(features(step)).backward()
    model.sparse.embedding_bags["x"](torch.tensor([1]), torch.tensor([0, 1])).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def gives_each_feature_its_own_batch(model, optimizer):
    inverse = ["a", "b", "c"], torch.tensor([[0, 1, 0], [0, 0, 0], [1, 0, 1]])
    given = KeyedJaggedTensor(
        inverse[0],
        torch.arange(7),
        lengths=torch.tensor([1, 2, 1, 0, 3]),
        stride_per_key_per_rank=[[2], [1], [2]],
        inverse_indices=inverse,
    )
    model(given).backward()
    optimizer.step()


@pytest.mark.parametrize(
    "program",
    [
        freezes_one_table,
        hooks_and_changes_a_member,
        accumulates_and_clips,
        gives_each_feature_its_own_batch,
    ],
)
def test_habits_act_as_on_torchrecs_own(client, program):
    assert_same(client, with_optimizer, program)


def test_a_copy_with_its_optimizer_trains_the_same_tables(client):
    train(*(original := with_optimizer()))
    model, optimizer = copy.deepcopy(distribute(*with_optimizer(), client))
    with optimizer:
        train(model, optimizer)
    torch.testing.assert_close(weights(model), weights(original[0]))


def keyed(model):
    sparse = KeyedOptimizerWrapper(
        dict(model.sparse.named_parameters()), lambda p: RowWiseAdagrad(p, 0.2)
    )
    dense = KeyedOptimizerWrapper({"scale": model.scale}, lambda p: optim.Adam(p, 0.05))
    return model, CombinedOptimizer([sparse, dense])


def warmed(optimizer):
    return warmup.WarmupOptimizer(optimizer, [warmup.WarmupStage(max_iters=5, value=0.1)], lr=0.3)


def test_torchrecs_optimizers_and_a_warm_up_that_is_resumed(client):
    original, stock = keyed(Model())
    train(original, warmed(stock))
    state = None
    for steps in (range(3), range(3, 6)):
        model, optimizer = distribute(*keyed(Model()), client, resume=bool(state))
        wrapper = warmed(optimizer)
        if state:
            model.load_state_dict(state[0])
            wrapper.load_state_dict(state[1])
        with optimizer:
            train(model, wrapper, steps)
        state = saved((model.state_dict(), wrapper.state_dict()))
    torch.testing.assert_close(weights(model), weights(original))
    assert client.table("sparse.embedding_bags.x.weight").optimizer == sw.RowwiseAdagrad(0.2, 1e-10)
    with pytest.raises(ValueError, match="wrap the one that you get back"):
        distribute((fresh := keyed(Model()))[0], warmed(fresh[1]), client)


@pytest.mark.parametrize("backwards", [1, 3])
def test_an_optimizer_in_backward_steps_for_each_backward(client, backwards):
    def build():
        options = {"lr": 0.2, "eps": 1e-8}
        _apply_optimizer_in_backward(
            RowWiseAdagrad, (model := Model()).sparse.parameters(), options
        )
        return model, optim.SGD([model.scale], 0.1)

    def program(model, optimizer):
        hooked = (getattr(each, "_in_backward_optimizers", []) for each in model.parameters())
        schedulers = [optim.lr_scheduler.StepLR(o, 1, 0.5) for o in chain([optimizer], *hooked)]
        for step in range(3):
            for part in range(backwards):
                model(features(step + part)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step(), optimizer.zero_grad()
            for scheduler in schedulers:
                scheduler.step()
        model(features(9)).backward()
        schedulers[0].step()  # That backward has had its rate.

    assert_same(client, build, program)
    assert client.table("sparse.embedding_bags.x.weight").step == 3 * backwards + 1


def test_on_meta_a_stored_table_keeps_the_default_initializer(client):
    for name in "xy":
        dim = Model().sparse.embedding_bags[name].embedding_dim
        stored = client.table(f"sparse.embedding_bags.{name}.weight", dim, optimizer=sw.SGD(0.1))
    model = Model(device=torch.device("meta"), weight_init_min=2.0, weight_init_max=3.0)
    model, _ = distribute(model, optim.SGD(model.parameters(), 0.1), client)
    assert model.sparse.embedding_bags["y"].table == stored
    assert abs(stored.pull(range(99), missing="initial")).max() < 1


def test_on_meta_each_table_gets_its_range_and_its_options(client):
    model = Model(device=torch.device("meta"), weight_init_min=2.0, weight_init_max=3.0)
    options = {
        "*": {"admission": sw.MinCount(2)},
        "y": {"initializer": sw.Zeros(), "evict_after": 1},
    }
    model, optimizer = distribute(
        model, optim.SGD(model.parameters(), 0.1), client, table_options=options
    )
    x, y = (each.table for each in model.sparse.embedding_bags.values())
    assert np.floor(x.pull(range(99), missing="initial")).tolist() == [[2] * 16] * 99
    assert not y.pull(range(99), missing="initial").any()
    with optimizer:
        train(model, optimizer, [0])
        assert (len(x), len(y)) == (0, 0)
        train(model, optimizer, [0])
    assert len(x) > 0
    custom = Model(device=torch.device("meta"), init_fn=nn.init.orthogonal_)
    with pytest.raises(ValueError, match=r"init_fn.*table_options"):
        distribute(custom, optim.SGD(custom.parameters(), 0.1), client)


@pytest.fixture
def tables(client):
    start = {"optimizer": sw.SGD(1.0), "initializer": sw.Normal(1.0)}
    return client.table("t", 2, **start), client.table("u", 3, **start)


IDS = torch.tensor([[5, 2**62], [5, 5]])


@pytest.mark.parametrize(
    "given",
    [
        IDS,
        IDS.tolist(),
        (IDS.flatten(), [2, 2]),
        torch.nested.nested_tensor(list(IDS), layout=torch.jagged),
        torchrec.JaggedTensor(IDS.flatten(), offsets=torch.tensor([0, 2, 4])),
    ],
    ids=["tensor", "list", "lengths", "nested", "jagged"],
)
def test_a_collection_by_hand_takes_a_dictionary(tables, given):
    t, u = (table.pull(IDS, missing="initial") for table in tables)
    word = tables[0].pull(["x", "y"], missing="initial")
    bags = EmbeddingBagCollection(
        {"ids": tables, "word": tables[0]}, mode={"t": "sum", "u": "mean"}
    )
    assert (bags.names, bags.dims) == (["ids@t", "ids@u", "word"], [2, 3, 2])
    with Optimizer(bags) as optimizer:
        pooled = bags({"word": ["x", "y"], "ids": given, "other": None})
        np.testing.assert_allclose(pooled.detach(), np.hstack([t.sum(1), u.mean(1), word]), 1e-6)
        pooled.sum().backward()
        optimizer.step()
    np.testing.assert_allclose(tables[0].pull(IDS[0]), t[0] - [[3], [1]], 1e-6)
    np.testing.assert_allclose(tables[1].pull(IDS[0]), u[0] - [[1.5], [0.5]], 1e-6)


def test_rows_by_hand_have_the_shape_of_their_ids(tables):
    rows = EmbeddingCollection({"a": tables[0], "b": tables[1]})({"a": IDS, "b": IDS[0]})
    np.testing.assert_array_equal(rows["a"].detach(), tables[0].pull(IDS, missing="initial"))
    assert rows["b"].relu_().shape == (2, 3)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"a": IDS}, "no feature 'b'"),
        ({"a": IDS, "b": IDS[:1]}, "as many bags"),
        ({"a": IDS, "b": (IDS[0], [3, -1])}, "length"),
        ({"a": IDS, "b": (IDS[0], [1, 2])}, "add up"),
        ({"a": IDS, "b": IDS.float()}, "integers"),
        (KeyedJaggedTensor(["a", "b"], IDS[0], lengths=torch.tensor([2, 1])), "add up to 3"),
        (IDS, "dict of features"),
    ],
)
def test_a_bad_batch_says_why(tables, given, words):
    with pytest.raises((KeyError, ValueError, TypeError), match=words):
        EmbeddingBagCollection({"a": tables[0], "b": tables[1]})(given)


def test_separate_modules_need_one_message_for_each_batch(tables, messages):
    model = nn.ModuleList(map(Embedding, tables))

    def forward(ids):
        return sum(module(ids).sum() for module in model)

    with Optimizer(model) as optimizer:
        assert optimizer.session_step == 0
        for ids in (IDS, IDS + 1):  # Two micro-batches.
            prefetch(dict.fromkeys(model, ids))
            forward(ids).backward()
        optimizer.step()
    with torch.no_grad():
        for module in model:
            module.prefetch(IDS)
        forward(IDS)
    assert messages() == ["prefetch", "prefetch", "submit", "a pull"]


@pytest.mark.parametrize("every", [1, 2])
def test_looking_ahead_changes_no_result_and_sends_each_pull_behind_a_step(client, messages, every):
    def program(model, optimizer):
        batches = map(features, [0, 0, 1, 2])
        if isinstance(optimizer, Optimizer):
            assert optimizer.session_step == 0
            batches = lookahead(batches, lambda batch: {model.sparse: batch})
        for count, batch in enumerate(batches, 1):
            model(batch).backward()
            if count % every == 0:
                optimizer.step(), optimizer.zero_grad()

    assert_same(client, with_optimizer, program)
    assert messages()[: 4 + 4 // every] == (["prefetch"] * every + ["submit"]) * (4 // every)


@pytest.mark.parametrize("wire", ["float32", "bfloat16"])
def test_looking_ahead_over_tcp_changes_no_bit_wherever_the_steps_come(wire, monkeypatch):
    aheads, real, digests = [], SyncSession.prefetch, set()
    monkeypatch.setattr(
        SyncSession, "prefetch", lambda *a, ahead: aheads.append(ahead) or real(*a, ahead=ahead)
    )
    with sw.Server("tcp://127.0.0.1:0") as server, sw.connect(server.urls) as client:
        for prefix in ("plain.", "ahead."):
            model, optimizer = distribute(*with_optimizer(), client, prefix=prefix, wire=wire)
            batches = map(features, range(14))
            if prefix == "ahead.":
                # The other run's first forward has no session, and must read the same.
                assert optimizer.session_step == 0
                batches = lookahead(batches, lambda batch, model=model: {model.sparse: batch})
            with optimizer:
                for count, batch in enumerate(batches):
                    model(batch).backward()
                    for _ in range({5: 0, 10: 2}.get(count, 1)):
                        optimizer.step()
                    optimizer.zero_grad()
            digests.add(tuple(each.table.digest() for each in model.sparse.embedding_bags.values()))
    assert len(digests) == 1
    assert 4 < sum(aheads) < 12
