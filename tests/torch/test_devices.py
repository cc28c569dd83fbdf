"""Models on another device than the CPU.

torch's `lazy` device needs no GPU, and like one refuses CPU tensors and numpy. It has no pinned
memory and no streams.
"""

import copy

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch._lazy import ts_backend

import stepwire as sw
from stepwire.client.sessions._sync import SyncSession
from stepwire.torch import (
    Checkpoints,
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    Optimizer,
    distribute,
)
from stepwire.torch.modules._gradient import Gradient
from stepwire.torch.training import _ranks
from tests.support.sites import raises
from tests.torch.models import (
    assert_one_step_is_equal,
    assert_same_weights,
    batch,
    make,
    padding_batch,
    train,
)

BATCHES = [*map(batch, range(10)), padding_batch()]


@pytest.fixture(scope="session", params=["lazy", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "lazy":
        ts_backend.init()
    return request.param


@pytest.fixture
def table(client):
    return client.table("t", 3, optimizer=sw.SGD(1.0), initializer=sw.Normal(1.0))


@pytest.mark.parametrize("dense_on_server", [False, True])
@pytest.mark.parametrize("rule", ["SGD", "Adagrad", "SparseAdam"])
def test_a_converted_model_follows_the_original(client, rule, dense_on_server, device):
    original, stock = make(rule)
    model, optimizer = distribute(
        *make(rule, device=device), client, dense_on_server=dense_on_server
    )
    with optimizer:
        losses = train(model, optimizer, BATCHES)
    np.testing.assert_allclose(losses, train(original, stock, BATCHES), rtol=1e-4)
    assert_same_weights(model, original)


@pytest.mark.parametrize("mode", [sw.HalfAsync(1), sw.Geo(every=3)])
def test_other_modes_follow_the_original(client, mode, device):
    original, stock = make()
    model, optimizer = distribute(*make(device=device), client, dense_on_server=True, mode=mode)
    with optimizer:
        train(model, optimizer, BATCHES)
    train(original, stock, BATCHES)
    assert_same_weights(model, original)


@pytest.mark.parametrize("dense_on_server", [False, True])
def test_the_device_may_be_torchs_default(client, dense_on_server, device):
    original, stock = make()
    moved, batches = make(device=device), [padding_batch(), *BATCHES]
    with torch.device(device):
        model, optimizer = distribute(*moved, client, dense_on_server=dense_on_server)
        with optimizer:
            train(model, optimizer, batches)
        assert model.users.to_torch(2).weight.is_cpu
    train(original, stock, batches)
    assert_same_weights(model, original)


def test_prefetches_accumulation_and_clipping_act_as_on_the_original(client, device):
    def program(model, optimizer, prefetch):
        for step in range(0, 6, 2):
            optimizer.zero_grad()
            for half in (step, step + 1):
                model(*batch(half)).backward()
            prefetch(batch(step + 2)[0])
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    original, (stock,) = make(sparse=False)
    program(original, stock, lambda _: None)
    model, optimizer = distribute(*make(device=device), client)
    with optimizer:
        program(model, optimizer, lambda ids: model.users.prefetch(ids.to(device)))
    assert_same_weights(model, original)


@pytest.mark.cuda  # A move to `lazy` replaces the parameters, which no optimizer follows.
def test_a_model_may_move_to_the_gpu_after_it_is_converted(client):
    original, stock = make()
    model, optimizer = distribute(*make(), client, dense_on_server=True)
    with optimizer:
        train(model.cuda(), optimizer, BATCHES)
    train(original, stock, BATCHES)
    assert_same_weights(model, original)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("module_moves", [False, True])
def test_ids_on_the_device_give_the_bags_of_the_namesake(table, mode, module_moves, device):
    ours = EmbeddingBag(table, mode=mode, padding_idx=0).to(device if module_moves else "cpu")
    inputs = [torch.tensor(each).to(device) for each in ([1, 2, 2, 0, 5, 0, 9], [0, 3, 3, 6])]
    assert_one_step_is_equal(ours, *inputs, device=device)


@pytest.mark.parametrize("kind", [EmbeddingBagCollection, EmbeddingCollection])
def test_a_collection_gives_and_learns_on_the_device_what_it_does_on_the_cpu(client, kind, device):
    def run(place):
        x, y = (client.table(place + name, dim) for name, dim in (("x", 2), ("y", 3)))
        for each in (x, y):
            each.assign(range(9), torch.arange(9.0 * each.dim).view(9, -1))
        module = kind({"a": x, "b": [x, y]}).to(place)
        a, *b = (torch.tensor(each).to(place) for each in ([[1, 2], [2, 8]], [3, 1, 3], [0, 3]))
        with Optimizer(module) as optimizer:
            found = module({"a": a, "b": tuple(b)})
            outputs = list(found.values()) if isinstance(found, dict) else [found]
            assert {each.device.type for each in outputs} == {place}
            sum(each.square().sum() for each in outputs).backward()
            optimizer.step()
        return [each.detach().cpu() for each in outputs], x.pull(range(9)), y.pull(range(9))

    torch.testing.assert_close(run(device), run("cpu"))


def test_a_group_with_no_backend_for_the_cpu_gets_tensors_on_the_accelerator(monkeypatch, device):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(device))
    monkeypatch.setattr(distributed, "all_reduce", lambda given: seen.append(given.device.type))
    seen = []
    distributed.init_process_group("cuda:gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert (_ranks.summed(torch.tensor(2.0), torch.device("cpu")).device.type, seen) == (
            "cpu",
            [device],
        )
    finally:
        distributed.destroy_process_group()


def test_collectives_use_the_models_device_and_not_the_current_one(
    client, monkeypatch, tmp_path, device
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(distributed, "all_reduce", lambda given: seen.add(given.device.type))
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    seen = set()
    distributed.init_process_group("cuda:gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model, optimizer = distribute(*make(device=device), client)
        model(*batch(0)).backward()
        optimizer.clip_grad_norm_(1)
        Checkpoints(tmp_path, model, optimizer).wait()
    finally:
        distributed.destroy_process_group()
    assert seen == {device}


def test_tables_from_meta_join_the_rest_of_the_model(client, device):
    model = nn.Sequential(nn.Embedding(10**9, 4, device="meta"), nn.Linear(4, 1).to(device))
    model, _ = distribute(model, torch.optim.SGD(model.parameters(), 0.1), client)
    assert {each.device.type for each in model.parameters()} == {device}
    assert model([1]).device.type == device


def test_a_weight_on_the_device_is_read_trained_and_loaded(client, device):
    def program(model, optimizer):
        first = copy.deepcopy(model.state_dict())
        for _ in range(2):
            model.load_state_dict(first)
            optimizer.zero_grad()
            (model.users.weight @ model.tags.weight.T).square().mean().backward()
            optimizer.step()
        return model

    converted = program(*distribute(*make(device=device), client))
    original, [stock] = make()
    assert_same_weights(converted, program(original, stock))


def test_strings_and_empty_inputs_give_rows_on_the_device(table, device):
    words = Embedding(table).to(device)
    expected = torch.from_numpy(table.pull(["lost", "card"], missing="initial")).to(device)
    torch.testing.assert_close(words(["lost", "card"]).detach(), expected)
    assert words(torch.zeros(0, dtype=torch.int64).to(device)).device.type == device


@pytest.mark.cuda
def test_rows_and_gradients_pass_through_pinned_memory(table, monkeypatch):
    pinned = {}

    def watch(name, real):
        def watched(session, given, out, *rest):
            floats = given["t"][1] if name == "submit" else out["t"]
            pinned[name] = torch.from_numpy(floats).is_pinned()
            return real(session, given, out, *rest)

        monkeypatch.setattr(SyncSession, name, watched)

    for name in ("pull", "prefetch", "submit"):
        watch(name, getattr(SyncSession, name))
    module, ids = Embedding(table).cuda(), torch.arange(5).cuda()
    with Optimizer(module) as optimizer:
        assert optimizer.session_step == 0
        module(ids).sum().backward()
        module.prefetch(ids)
        optimizer.step()
    assert pinned == {"pull": True, "prefetch": True, "submit": True}


@pytest.mark.cuda
def test_a_busy_gpu_gets_each_pulls_own_rows(table):
    """Copies to the GPU do not wait, so a pinned buffer must not be reused before its turn."""
    module, ids = Embedding(table).cuda(), torch.arange(40_000).view(40, -1)
    busy, outputs = torch.ones(4096, 4096).cuda(), []
    with torch.no_grad():
        for each in ids.cuda():
            busy @ busy
            outputs.append(module(each))
    expected = torch.from_numpy(table.pull(ids, missing="initial"))
    assert torch.equal(torch.stack(outputs).cpu(), expected)


@pytest.mark.cuda
def test_autocast_clipping_and_an_overflow_act_as_on_the_original(client):
    def program(model, optimizer):
        scaler = torch.amp.GradScaler("cuda", 1024.0)
        for step in range(4):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                spike = model.users(torch.tensor([1]).cuda()).sum() * (1e38 if step == 1 else 0)
                scaler.scale(model(*batch(step)) + spike).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512

    original, (stock,) = make(sparse=False, device="cuda")
    program(original, stock)
    model, optimizer = distribute(*make(device="cuda"), client)
    with optimizer:
        program(model, optimizer)
    assert_same_weights(model, original, tolerance=1e-3)
    assert model.users.table.step == 3


def test_a_gradient_that_is_not_finite_names_its_id(table, device):
    module = Embedding(table).to(device)
    with Optimizer(module) as optimizer:
        (module(torch.tensor([7]).to(device)).sum() * float("inf")).backward()
        with raises("not_finite", "for id 7"):
            optimizer.step()


@pytest.mark.cuda
def test_ranks_compare_notes_over_nccl_too(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert _ranks.summed(torch.tensor(2.0), gpu := torch.device("cuda")) == 2
        assert _ranks.from_all("a", gpu) == [_ranks.from_rank_0(lambda: "a", gpu)]
        gradient = Gradient("t", 1)
        gradient.record((np.array([4]), np.full((1, 1), 2, np.float32)), None)
        assert _ranks.joint_rows(gradient, gpu).tolist() == [[2]]
    finally:
        distributed.destroy_process_group()
