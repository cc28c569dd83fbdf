"""A run trains only the tables that it has made, loaded, restored or been told to resume."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import stepwire as sw
from stepwire.torch import Checkpoints, Embedding, Optimizer, distribute
from stepwire.torch.converting import _uploading
from tests.support.sites import PATIENCE, fresh_url, raises, until
from tests.support.stores import DurableStore
from tests.torch.models import ROWS, assert_same_weights, batch, make, train
from tests.torch.test_checkpoints import original_after

WAYS_OUT = r"restore\(\).*resume=True.*prefix.*drop"


@pytest.fixture
def url():
    with sw.Server(fresh_url("shm")) as server:
        yield server.urls[0]


@pytest.fixture
def connect(url):
    clients = []
    yield lambda: clients.append(sw.connect(url, PATIENCE)) or clients[-1]
    for each in clients:
        each.close()


def launch(client, steps=(), rule="Adagrad", seed=0, **options):
    model, optimizer = distribute(*make(rule, seed), client, **options)
    if steps:
        with optimizer:
            train(model, optimizer, map(batch, steps))
    return model, optimizer


@pytest.mark.parametrize("options", [{}, {"dense_on_server": True}, {"job": "same"}])
def test_a_second_run_is_stopped_at_its_first_step(client, options):
    table = launch(client, [0], **options)[0].users.table
    version, (model, optimizer) = table.version, launch(client, seed=1, **options)
    model(*batch(1)).backward()
    with raises("config_mismatch", WAYS_OUT):
        optimizer.step()
    assert table.version == version
    launch(client, [1], resume=True, **options)
    assert table.step == 2


def test_tables_that_were_built_by_hand_are_owned_too(client):
    def step(model, **options):
        with Optimizer(model, **options) as optimizer:
            optimizer.step()

    step(first := Embedding(table := client.table("t", 1)))
    step(first)
    with raises("config_mismatch", WAYS_OUT):
        step(second := Embedding(table))
    step(second, resume=True)
    with raises("config_mismatch", WAYS_OUT):
        step(first)
    assert table.step == 3


def test_a_load_counts_only_for_the_client_that_made_it(connect, tmp_path):
    first, second = connect(), connect()
    launch(first, [0])
    first.save(tmp_path / "saved")
    first.load(tmp_path / "saved")
    with raises("config_mismatch", WAYS_OUT):
        launch(second, [1])
    launch(first, [1])
    with raises("config_mismatch", WAYS_OUT):
        launch(first, [2])


@pytest.mark.parametrize("dense_on_server", [False, True])
@pytest.mark.parametrize("earlier", ["whole", "cut short", "edited", "another rule", "warm"])
def test_rows_that_were_never_trained_give_way(client, monkeypatch, earlier, dense_on_server):
    options = {"seed": 1, "dense_on_server": dense_on_server}
    if earlier == "cut short":
        with monkeypatch.context() as patch:
            patch.setattr(_uploading, "_UPLOAD_FLOATS", 8)
            (model, optimizers) = make("Adagrad", seed=1)
            model.tags.weight.data[-1] = torch.nan
            with raises("not_finite"):
                distribute(model, optimizers, client)
    elif earlier == "warm":
        train(*(warm := make("SparseAdam")), [batch(5)])
        distribute(*warm, client)
    else:
        model, _ = launch(client, rule="SGD" if earlier == "another rule" else "Adagrad", **options)
        if earlier == "edited":
            model.users.weight.data[3] = 9
    model, _ = launch(client, range(2), dense_on_server=dense_on_server)
    assert_same_weights(model, original_after(2))


@pytest.mark.parametrize("keeps", ["log", "compacted log", "store"])
def test_that_holds_after_a_restart_of_the_server(tmp_path, keeps):
    limits = sw.Limits(log_bytes=1 << 16) if keeps == "compacted log" else sw.Limits()
    url, store = fresh_url("shm"), DurableStore()
    options = {"store": store} if keeps == "store" else {"data_dir": tmp_path, "limits": limits}
    with sw.Server(url, **options), sw.connect(url) as client:
        launch(
            client, [0] if keeps == "store" else (), "SGD", seed=1, job="a", dense_on_server=True
        )
        if keeps == "compacted log":
            with client.table("filler", 64).session() as session:
                for _ in range(9):
                    session.commit(range(1000), np.ones((1000, 64)))
            until(lambda: list(tmp_path.glob("state-*")))
    with sw.Server(url, **options), sw.connect(url) as client:
        model, _ = launch(client, [0], "SGD", job="a", dense_on_server=True)
        if keeps == "store":
            assert model.users.table.step == 2
        else:
            assert_same_weights(model, original_after(1, "SGD"))


@pytest.mark.parametrize("over_an_upload", [False, True])
def test_imported_rows_stay(client, over_an_upload):
    if over_an_upload:
        launch(client, rule="SGD")
    client.table("users.weight", 4, optimizer=sw.SGD(0.1)).assign([1, 2], np.ones((2, 4)))
    for _ in range(2):
        weight = launch(client, rule="SGD")[0].users.weight
        assert torch.equal(weight, make()[0].users.weight.index_fill(0, torch.tensor([1, 2]), 1))


def test_ranks_wait_for_their_own_runs_upload(connect):
    launch(connect(), seed=7)

    def rank(number):
        return launch(connect(), seed=number, rank=number, world=2, job="second")[0]

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rank, 1)
        with pytest.raises(TimeoutError):
            waiting.result(0.3)
        rank(0)
        assert torch.equal(waiting.result().users.weight, make()[0].users.weight)


def test_ranks_that_cannot_tell_two_launches_apart_are_told_what_to_give(client):
    for _ in range(2):
        launch(client, world=2)
    with pytest.raises(ValueError, match="a job of its own"):
        launch(client, seed=1, world=2)
    with pytest.raises(sw.StepTimeout, match=r"no upload from this run.*rank 0 uploads"):
        launch(client, rank=1, world=2, job="other", timeout=0.1)


def test_a_late_rank_joins_a_nameless_run_that_awaits_it(connect):
    options = {"dense_on_server": True, "mode": sw.Async(), "world": 2}
    launch(connect(), [0], **options)
    assert launch(connect(), [1], rank=1, **options)[0].users.table.step == 2
    with raises("config_mismatch", WAYS_OUT):
        launch(connect(), [2], rank=1, **options)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("moment", ["before the first step", "in a session", "between two"])
def test_a_forward_with_no_backward_takes_nobodys_seat(connect, moment, resume):
    model, optimizer = launch(connect())
    done = 0 if moment == "before the first step" else 1
    train(model, optimizer, map(batch, range(done)))
    if moment == "between two":
        optimizer.close()
    evaluator = launch(client := connect(), resume=resume)[0].eval()
    assert evaluator.users(torch.tensor(3)).tolist() == model.users.table.pull(3).tolist()
    assert bool(client.stats()[0]["tables"][0]["session"]) == (moment == "in a session")
    train(model, optimizer, map(batch, range(done, 2)))
    assert_same_weights(model, original_after(2))


def test_a_forward_after_the_last_epoch_takes_no_seat(connect):
    model, optimizer = launch(client := connect())
    for step in range(2):
        with optimizer:
            train(model, optimizer, [batch(step)])
        model(*batch(7))
        assert not client.stats()[0]["tables"][0]["session"]
    assert_same_weights(model, original_after(2))


@pytest.mark.parametrize("is_in_session", [False, True])
def test_a_restore_never_wipes_a_job_that_is_running(connect, data, monkeypatch, is_in_session):
    monkeypatch.setattr("stepwire.torch.checkpoints._checkpoints._HANG_UP_SECONDS", 0.1)
    model, optimizer = launch(running := connect())
    Checkpoints(data, model, optimizer).restore()
    train(model, optimizer, [batch(0)])
    if not is_in_session:
        optimizer.close()
    second = Checkpoints(data, *launch(connect()))
    with raises("table_in_use", "nothing was restored"):
        second.restore()
    train(model, optimizer, [batch(1)])
    assert_same_weights(model, original_after(2))
    running.close()
    monkeypatch.undo()
    second.restore()
    assert connect().table("users.weight").step == 0


def test_a_compiled_part_leaves_no_trace_in_the_names(client):
    inner = torch.compile(nn.Sequential(nn.Embedding(ROWS, 2)), backend="eager")
    model = torch.compile(nn.ModuleDict({"tower": inner}), backend="eager")
    distribute(model, torch.optim.SGD(model.parameters(), 0.1), client, include=["tower"])
    assert [each["name"] for each in client.stats()[0]["tables"]] == ["tower.0.weight"]
