from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

import stepwire as sw
from stepwire.torch import Embedding, EmbeddingBag, distribute
from stepwire.torch.converting._finding import find_embeddings
from stepwire.torch.converting._matching import Owner, match_table
from stepwire.torch.training._groups import remove_parameters
from tests.support.sites import fresh_url
from tests.support.stores import DurableStore
from tests.torch.models import ROWS, Model, assert_same_weights, batch, make, train


def found(model, include=None):
    return find_embeddings(model, {p for p in model.parameters() if p.requires_grad}, include)


def tied():
    model = Model()
    model.tags.weight = model.users.weight
    model.alias = model.users
    return model


@pytest.mark.parametrize(
    ("include", "names"),
    [
        (None, ["0.users.weight", "0.tags.weight"]),
        (["0.tags"], ["0.tags.weight"]),
        ("0.tags", ["0.tags.weight"]),
        (lambda name, module: isinstance(module, nn.Embedding) and name != "1", ["0.users.weight"]),
    ],
)
def test_finding_passes_over_what_is_frozen_or_not_included(include, names):
    model = nn.Sequential(Model(), nn.Embedding.from_pretrained(torch.ones(2, 2)))
    assert [each.name for each in found(model, include)] == names


def test_finding_gathers_every_use_of_a_tied_weight():
    (only,) = found(tied(), ["tags"])
    assert (only.name, list(only.modules)) == ("users.weight", ["users", "tags", "alias"])


@pytest.mark.parametrize(
    ("make_optimizer", "expected"),
    [
        (lambda p: optim.SGD(p, torch.tensor(0.5)), sw.SGD(0.5)),
        (lambda p: optim.Adagrad(p, 0.2, 0, 0, 0.1, 1e-3), sw.Adagrad(0.2, 0.1, 1e-3)),
        (lambda p: optim.SparseAdam(p, 0.3, (0.5, 0.6), 1e-4), sw.Adam(0.3, (0.5, 0.6), 1e-4)),
        (
            lambda p: optim.Adam(p, 0.3, weight_decay=0.1),
            sw.Adam(0.3, weight_decay=0.1, late_eps=True),
        ),
        (lambda p: optim.AdamW(p), sw.AdamW()),
    ],
)
def test_matching(make_optimizer, expected):
    weight = nn.Parameter(torch.ones(2, 2))
    optimizer = make_optimizer([weight])
    assert match_table("w", Owner(optimizer, optimizer.param_groups[0]), True) == expected


def test_swapping_keeps_options_and_ties(client):
    model = tied().double().eval()
    model.tags.mode, model.tags.include_last_offset = "sum", True
    assert distribute(model, sgd(model), client)[0] is model
    assert isinstance(model.users, Embedding)
    assert isinstance(model.tags, EmbeddingBag)
    assert (model.tags.mode, model.tags.include_last_offset, model.tags.padding_idx) == (
        "sum",
        True,
        0,
    )
    assert model.alias is model.users
    assert not model.users.training
    assert model.users([1]).dtype == torch.float64


def test_removing_takes_the_state_and_name_along():
    model = Model()
    optimizer = optim.Adagrad(model.named_parameters())
    remove_parameters(optimizer, [model.users.weight, model.tags.weight])
    assert optimizer.param_groups[0]["param_names"] == ["head.weight", "head.bias"]
    assert (
        set(optimizer.state)
        == set(optimizer.param_groups[0]["params"])
        == set(model.head.parameters())
    )


def test_tied_weights_with_a_padding_row_that_is_not_zeros_train_as_before(client):
    def build():
        torch.manual_seed(0)
        model = tied()
        del model.alias
        model.tags.padding_idx = None
        nn.init.normal_(model.users.weight)
        return model, optim.Adagrad(model.parameters(), 0.1)

    (original, stock), batches = build(), [batch(step) for step in range(10)]
    train(original, stock, batches)
    model, optimizer = distribute(*build(), client)
    with optimizer:
        train(model, optimizer, batches)
    assert model.users.table is model.tags.table
    assert_same_weights(model, original)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_model_may_be_an_embedding_and_one_on_meta_is_not_uploaded(client, device):
    stock = nn.Embedding(5 if device == "cpu" else 10**12, 2, device=device)
    model, optimizer = distribute(stock, optim.SGD(stock.parameters(), 1.0), client)
    with optimizer:
        model([3]).sum().backward()
        optimizer.step()
    assert len(client.table("weight")) == (5 if device == "cpu" else 1)


def test_every_rank_starts_from_rank_0s_weights(client):
    built = [make(seed=rank) for rank in range(2)]

    def convert(rank):
        return distribute(*built[rank], client, dense_on_server=True, rank=rank, world=2)[0]

    with ThreadPoolExecutor() as pool:
        for model in pool.map(convert, [1, 0]):
            assert_same_weights(model, make(seed=0)[0], 0)


def test_a_second_job_takes_the_trained_weights_and_its_own_rate(client):
    first, optimizer = distribute(*make(), client, dense_on_server=True)
    with optimizer:
        train(first, optimizer, [batch(0)])
    original, (stock,) = make()
    train(original, stock, [batch(0)])
    model, (local,) = make(seed=1)
    local.param_groups[0]["lr"] = 0.5
    model, optimizer = distribute(model, local, client, dense_on_server=True, resume=True)
    assert_same_weights(model, original)
    assert {group["lr"] for group in optimizer.param_groups} == {0.5}


class Subclass(nn.Embedding):
    pass


def sgd(model, **options):
    return optim.SGD(model.parameters(), 0.1, **options)


def changed(change):
    def spoil(model):
        change(model)
        return sgd(model)

    return spoil


def hooked(model):
    (optimizer := sgd(model)).register_step_pre_hook(print)
    return optimizer


def used(model):
    optimizer = optim.Adagrad(model.parameters())
    train(model, optimizer, [batch(0)])
    return optimizer


def tie_to_output(model):
    model.output = nn.LayerNorm((ROWS, 4))
    model.output.weight = model.tags.weight


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda m: sgd(m, momentum=0.9), {}, "momentum=0.9; .*SparseAdam"),
        (lambda m: sgd(m, weight_decay=0.1), {}, "weight_decay=0.1, .*sparse_updates=True"),
        (lambda m: sgd(m, maximize=True), {}, "negate the loss"),
        (lambda m: optim.Adagrad(m.parameters(), lr_decay=0.1), {}, "use a scheduler"),
        (lambda m: optim.Adam(m.parameters()), {}, "every row .*sparse_updates=True"),
        (lambda m: optim.RMSprop(m.parameters()), {}, "RMSprop; use torch.optim.SGD"),
        (used, {"dense_on_server": True}, "distribute before training"),
        (lambda m: [sgd(m), sgd(m)], {}, "two optimizers"),
        (changed(lambda m: m.tags.weight.register_hook(print)), {}, "hooks on its weight"),
        (sgd, {"table_options": {"tag": {}}}, "'tag', which matches none"),
        (sgd, {"table_options": {"*": {"dim": 3}}}, "some of .'admission'"),
        (lambda m: optim.lr_scheduler.StepLR(sgd(m), 1).optimizer, {}, "scheduler afterwards"),
        (changed(lambda m: setattr(m.tags, "max_norm", 1)), {}, "'tags' .*max_norm; .*renorm"),
        (changed(lambda m: setattr(m.tags, "scale_grad_by_freq", True)), {}, "use Adagrad"),
        (changed(lambda m: setattr(m, "tags", Subclass(2, 2))), {}, "its class Subclass"),
        (changed(lambda m: setattr(m.tags, "forward", print)), {}, r"its own forward\(\)"),
        (changed(lambda m: prune.identity(m.tags, "weight")), {}, "its member 'weight'"),
        (hooked, {}, "the hooks of its SGD"),
        (lambda m: sgd(m, differentiable=True), {}, "differentiable=True"),
        (changed(tie_to_output), {}, "tie to 'output', a LayerNorm"),
        (changed(lambda m: m.tags.requires_grad_(False)), {"include": ["tags"]}, "being frozen"),
        (sgd, {"include": ["tag"]}, r"embeddings are \['users', 'tags'\]"),
        (sgd, {"include": ["tags"], "dense_on_server": True}, "add it to `include`"),
        (sgd, {"include": []}, "has no table"),
        (sgd, {"rank": 1}, "rank must be"),
    ],
)
def test_what_cannot_be_matched_says_what_to_use_and_changes_nothing(
    client, spoil, options, message
):
    model = Model()
    optimizer = spoil(model)
    with pytest.raises(ValueError, match=message):
        distribute(model, optimizer, client, **options)
    assert type(model.users) is nn.Embedding
    with pytest.raises(sw.StepwireError, match=r"users\.weight"):
        client.table("users.weight")


@pytest.mark.parametrize("dense_on_server", [False, True])
def test_a_plug_in_store_trains_as_the_native_table_does(client, dense_on_server):
    def trained(on):
        torch.manual_seed(0)
        model = Model()
        model, optimizer = distribute(
            model, optim.SGD(model.parameters(), 0.1), on, dense_on_server=dense_on_server
        )
        with optimizer:
            train(model, optimizer, [batch(step) for step in range(5)])
        return model.users.to_torch(ROWS).weight

    with (
        sw.Server(fresh_url("shm"), store=DurableStore()) as server,
        sw.connect(server.urls) as own,
    ):
        torch.testing.assert_close(trained(own), trained(client))


def test_the_tables_may_take_a_stores_own_optimizer():
    with (
        sw.Server(fresh_url("shm"), store=DurableStore()) as server,
        sw.connect(server.urls) as own,
    ):
        model, scaled = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False), {"by": 4}
        model, optimizer = distribute(
            model,
            optim.RMSprop(model.parameters(), 100),
            own,
            table_optimizer=sw.StoreOptimizer("scaled", 0.5, scaled),
        )
        with optimizer:
            model(torch.tensor([1])).sum().backward()
            optimizer.step()
        assert model.table.pull([0, 1])[:, 0].tolist() == [1, -1]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("source", ["rows.npy", "rows.safetensors"])
def test_an_imported_table_is_taken_with_its_initializer(stepwire, device, source):
    client, keys = stepwire.client, np.arange(5)
    np.save("rows.npy", np.ones((3, 2)))
    first = stepwire.fill("first", keys[:3], np.ones((3, 2)))
    stepwire("export", "first", "rows.safetensors")
    want = first.pull(keys, missing="zeros" if source == "rows.npy" else "initial")
    stepwire("import", "weight", source, "--settings", '{"optimizer": {"type": "SGD", "lr": 1}}')

    def convert(rule=optim.SGD, **options):
        model = nn.Embedding.from_pretrained(torch.ones(3, 2, device=device), freeze=False)
        return distribute(model, rule(model.parameters(), 1.0), client, resume=True, **options)

    for _ in range(2):  # The second run finds the table trained.
        model, optimizer = convert()
        with optimizer:
            rows = model(torch.from_numpy(keys))
            np.testing.assert_array_equal(rows.detach(), want)
            rows[0].sum().backward()
            optimizer.step()
        want[0] -= 1
    with pytest.raises(sw.StepwireError, match=r"not Adagrad\([^;]*config_mismatch"):
        convert(optim.Adagrad)
    with pytest.raises(sw.StepwireError, match=r"initializer=.*config_mismatch"):
        convert(table_options={"*": {"initializer": sw.Normal()}})
