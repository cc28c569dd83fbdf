import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import stepwire as sw
from stepwire.torch import Embedding, Optimizer, distribute
from tests.support.sites import fresh_url, raises
from tests.torch.models import assert_same_weights, batch, joined, make, padding_batch, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning:torch.optim.lr_scheduler")
IDS = torch.tensor([1, 2])


def assert_same_training(client, program, rule="SGD", sparse=False, **options):
    """`program` trains the original model, and then the converted one."""
    original, (stock,) = make(rule, sparse=sparse)
    program(original, stock)
    model, optimizer = distribute(*make(rule), client, **options)
    with optimizer:
        program(model, optimizer)
    assert_same_weights(model, original)


def two_tables(client, **options):
    tables = [client.table(n, 1, optimizer=sw.SGD(1.0), initializer=sw.Zeros()) for n in "ab"]
    model = nn.ModuleList(map(Embedding, tables))
    return model, Optimizer(model, **options), tables


def count(model, optimizer, scales=(1, 1)):
    """Adds each scale to its table's rows."""
    optimizer.zero_grad()
    sum(-scale * each(IDS).sum() for each, scale in zip(model, scales, strict=True)).backward()
    optimizer.step()


def counts(tables):
    return [(table.step, table.pull(1).item()) for table in tables]


@pytest.mark.parametrize("dense_on_server", [False, True])
@pytest.mark.parametrize("rule", ["SGD", "Adagrad", "SparseAdam"])
def test_a_converted_model_follows_the_originals_loss_curve(client, rule, dense_on_server):
    batches = [batch(step) for step in range(60)]
    batches[7] = padding_batch()
    original, stock = make(rule)
    expected = train(original, stock, batches)
    model, optimizer = distribute(*make(rule), client, dense_on_server=dense_on_server)
    with optimizer:
        np.testing.assert_allclose(train(model, optimizer, batches), expected, rtol=1e-3)
    assert np.mean(expected[-10:]) < np.mean(expected[:10]) / 2
    assert_same_weights(model, original, 1e-4)


@pytest.mark.parametrize("dense_on_server", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, 9, cycle_momentum=False),
    ],
)
def test_schedulers_reach_the_tables(client, schedule, dense_on_server):
    def program(model, optimizer):
        scheduler = schedule(optimizer)
        for step in range(8):
            train(model, optimizer, [batch(step)])
            scheduler.step()

    assert_same_training(client, program, dense_on_server=dense_on_server)


@pytest.mark.parametrize(
    "clear",
    [
        lambda model, optimizer: optimizer.zero_grad(),
        lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda model, optimizer: model.zero_grad(),
    ],
)
def test_gradients_accumulate_until_they_are_cleared(client, clear):
    def program(model, optimizer):
        for step in range(4):
            model(*batch(step, 9)).backward()
            clear(model, optimizer)
            model(*batch(step, 8))  # Never backward.
            model(*batch(step, 0)).backward()
            twice = model(*batch(step, 1))
            twice.backward(retain_graph=True)
            twice.backward()
            optimizer.step()

    assert_same_training(client, program, "Adagrad")


def test_rows_that_were_wiped_in_place_do_not_move_under_adam(client):
    module = Embedding(client.table("t", 2, optimizer=sw.Adam(0.1)))
    with Optimizer(module) as optimizer:
        module(IDS).sum().backward()
        optimizer.step()
        before = module.table.pull(IDS)
        module.zero_grad(set_to_none=False)
        module(IDS + 5).sum().backward()
        optimizer.step()
    np.testing.assert_array_equal(module.table.pull(IDS), before)


@pytest.mark.parametrize(
    "clip",
    [
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1, float("inf")),
        lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.01),
        lambda model, optimizer: (
            optimizer.clip_grad_norm_(0.1)
            if isinstance(optimizer, Optimizer)
            else nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        ),
    ],
)
def test_clipping_covers_the_tables(client, clip):
    def program(model, optimizer):
        for each in (batch(0), padding_batch(), batch(1)):
            optimizer.zero_grad()
            model(*each).backward()
            clip(model, optimizer)
            optimizer.step()

    assert_same_training(client, program)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_rows_and_skips_an_overflow(client, unscale_first):
    def program(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", 1024.0)
        for step in range(4):
            optimizer.zero_grad()
            spike = model.users(IDS).sum() * (1e38 if step == 1 else 0)
            scaler.scale(model(*batch(step)) + spike).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512

    assert_same_training(client, program)
    assert client.table("tags.weight").step == 3


def test_a_closure_and_activation_checkpoints(client):
    def program(model, optimizer):
        def closure():
            optimizer.zero_grad()
            checkpoint(model, *batch(0), use_reentrant=False).backward()
            return "loss"

        assert [optimizer.step(closure) for _ in range(2)] == ["loss"] * 2

    assert_same_training(client, program)


def test_forked_data_loader_workers_leave_the_sessions_alone():
    def program(model, optimizer):
        data = TensorDataset(*joined(*map(batch, range(4))))
        for _ in range(2):  # The second epoch forks while the sessions are open.
            train(model, optimizer, DataLoader(data, 8, num_workers=2))

    with sw.Server(fresh_url("shm")) as server, sw.connect(server.urls) as client:
        assert_same_training(client, program)


def test_modules_on_one_table_share_a_session_and_a_gradient(client):
    first = client.table("t", 1, optimizer=sw.Adagrad(1.0), initializer=sw.Zeros())
    model = nn.ModuleList([Embedding(first), Embedding(client.table("t"))])
    with Optimizer(model) as optimizer:
        count(model, optimizer, (3, -1))
    assert counts([first]) == [(1, 1.0)]
    with sw.connect("local://") as other:
        model.append(Embedding(other.table("t", 1)))
        with pytest.raises(ValueError, match="named 't' from two clients"):
            Optimizer(model)


def test_a_dense_optimizer_may_hold_all_the_parameters_and_gain_more(client):
    model = nn.Sequential(Embedding(client.table("t", 2)), nn.Linear(2, 1))
    dense, late = optim.AdamW(model.parameters(), 0.5), nn.Parameter(torch.zeros(()))
    with Optimizer(model, dense) as optimizer:
        optimizer.add_param_group({"params": [late]})
        dense.load_state_dict(dense.state_dict())  # Makes new groups.
        optimizer.param_groups[1]["lr"] = 0.25
        (model(IDS).sum() + late).backward()
        optimizer.step()
    assert late.item() == pytest.approx(-0.25)
    assert [len(group["params"]) for group in dense.param_groups] == [2, 1]
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25, pytest.approx(0.01)]


def test_a_bad_gradient_or_rate_in_one_table_steps_nothing(client):
    model, _, tables = two_tables(client)
    bias = nn.Parameter(torch.zeros(()))
    with Optimizer(model, optim.SGD([bias], 1.0)) as optimizer:
        (model[0](IDS).sum() + model[1](IDS[1]).sum() * torch.nan + bias).backward()
        with raises("not_finite", "table 'b': the gradient for id 2"):
            optimizer.step()
        optimizer.param_groups[-1]["lr"] = -1
        with pytest.raises(ValueError, match="table 'b': lr must be"):
            count(model, optimizer)
        assert (counts(tables), bias.item()) == ([(0, 0), (0, 0)], 0)
        optimizer.param_groups[-1]["lr"] = 1
        count(model, optimizer)
    assert counts(tables) == [(1, 1), (1, 1)]


def test_a_timeout_loses_nothing_and_a_table_needs_only_one_ranks_gradient(client):
    model, optimizer, tables = two_tables(client, rank=0, world=2, reduce="sum", timeout=0.3)
    model[0](IDS).sum().neg().backward()  # Nothing for table b.
    with pytest.raises(sw.StepTimeout) as late:
        optimizer.step()
    assert late.value.missing == [1]
    with raises("step_pending", "error.pending.wait"):
        optimizer.step()
    with client.session(tables, 1, 2, "sum") as session:
        session.commit({table.name: ([1], [[-10.0]]) for table in tables})
    late.value.pending.wait(30)
    assert counts(tables) == [(1, 11), (1, 10)]
    optimizer.zero_grad()
    assert optimizer.state_dict()["tables"]["a"]["step"] == 1


def test_a_successor_that_states_its_step_repeats_it_only_where_it_is_missing(client):
    model, optimizer, tables = two_tables(client, step=0)
    with tables[0].session() as session:  # As an older release's rank that died before table b.
        session.commit(IDS, -np.ones((2, 1)))
    for epochs in (1, 2):
        with optimizer:
            count(model, optimizer)
        assert counts(tables) == [(epochs, epochs)] * 2


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async()])
@pytest.mark.parametrize("lead", [1, 5])
def test_tables_with_other_clocks_each_take_every_batch(client, lead, mode):
    model, optimizer, tables = two_tables(client)
    with tables[0].session(mode=mode) as session:
        for _ in range(lead):
            session.submit([], []).wait()
    with optimizer:
        count(model, optimizer)
    assert counts(tables) == [(lead + 1, 1)] * 2


def test_ranks_may_have_any_number_of_batches_in_each_epoch():
    def rank(url, rank, sizes):
        with sw.connect(url) as client:
            model, optimizer, _ = two_tables(client, rank=rank, world=2, reduce="sum")
            for size in sizes:
                with optimizer:
                    for _ in range(size):
                        count(model, optimizer)

    with sw.Server(fresh_url("shm")) as server, ThreadPoolExecutor() as pool:
        list(pool.map(rank, [server.urls] * 2, [0, 1], [(3, 0, 2), (1, 4, 0)]))
        with sw.connect(server.urls) as client:
            assert counts(two_tables(client)[2]) == [(9, 10), (9, 10)]


@pytest.mark.parametrize("has_begun", [False, True])
def test_an_exception_frees_the_other_ranks(client, has_begun):
    model, optimizer, _ = two_tables(client, rank=0, world=2)
    model[0](IDS)
    other_model, other, _ = two_tables(client, rank=1, world=2)

    def fail():
        with other:
            if has_begun:
                other_model[1](IDS)
            raise KeyError("bad batch")

    with pytest.raises(KeyError):
        fail()
    for _ in range(2):
        with raises("session_failed", "bad batch"):
            optimizer.step()


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_the_state_records_the_clocks_and_checks_them(client):
    model, optimizer = distribute(*make("Adagrad"), client)
    with optimizer:
        train(model, optimizer, [batch(0), batch(1)])
        optimizer.param_groups[-1]["lr"] = 0.5
        state = saved(optimizer.state_dict())
        _, resumed = distribute(*make("Adagrad"), client)
        resumed.load_state_dict(state)
        assert resumed.param_groups[-1]["lr"] == 0.5
        torch.testing.assert_close(
            resumed.state_dict()["dense"][0]["state"], state["dense"][0]["state"]
        )
        train(model, optimizer, [batch(2)])
    with raises("step_mismatch", "'users.weight' is at step 3, but .* saved at step 2"):
        resumed.load_state_dict(state)
    with sw.connect("local://") as empty, raises("step_mismatch", "at step 0"):
        distribute(*make("Adagrad"), empty)[1].load_state_dict(state)
    for foreign, says in (
        (two_tables(client)[1], "has the tables"),
        (make()[1][0], "before distr"),
    ):
        with pytest.raises(ValueError, match=says):
            resumed.load_state_dict(foreign.state_dict())


def test_wrong_arguments_are_refused_at_once(client):
    with pytest.raises(ValueError, match="has no table"):
        Optimizer(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="'lr'"):
        two_tables(client, lr=0.1)
    with pytest.raises(ValueError, match="rank is 2 and world 2"):
        two_tables(client, rank=2, world=2)
    with pytest.raises(RuntimeError, match="init_process_group"):
        two_tables(client, world=2)[1].clip_grad_norm_(1)
