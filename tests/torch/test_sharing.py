"""A job's directory and tables, when readers, other jobs and its own past come in the way."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn, optim

import stepwire as sw
from stepwire.torch import Checkpoints, distribute, to_torch
from stepwire.torch.checkpoints import _fitting
from tests.support.sites import raises
from tests.torch.models import assert_same_weights, batch, make, train
from tests.torch.test_checkpoints import listing, original_after
from tests.torch.test_restoring import STEPS, growing
from tests.torch.test_runs import connect, launch, url  # noqa: F401


def saved_job(client, data, steps=3, keep=9, **options):
    model, optimizer = launch(client, **options)
    checkpoints = Checkpoints(data, model, optimizer, keep)
    with optimizer:
        for step in range(steps):
            train(model, optimizer, [batch(step)])
            checkpoints.save(step + 1)
    return model, optimizer, checkpoints


@pytest.fixture
def private():
    with sw.connect("local://") as other:
        yield other


def test_a_restore_on_other_servers_moves_latest_only_when_it_trains(client, private, data):
    saved_job(client, data)
    reader = Checkpoints(data, *(job := launch(private)))
    for name, step in (("000001-step-1", 1), ("000002-step-2", 2)):
        assert reader.restore(name) == step
        job[0](*batch(0))
        assert_same_weights(job[0], original_after(step))
        assert (data / "latest").resolve().name == "000003-step-3"
    train(*job, [batch(2)])
    assert (data / "latest").resolve().name == "000002-step-2"


def test_a_job_saves_while_another_reads_its_directory(client, private, data, monkeypatch):
    model, optimizer, checkpoints = saved_job(client, data, 1, keep=1)

    def overtaken(folder):
        monkeypatch.undo()
        train(model, optimizer, [batch(1)])
        checkpoints.save(2)
        return _fitting.read_files(folder)

    monkeypatch.setattr(_fitting, "read_files", overtaken)
    job = launch(private)
    assert Checkpoints(data, *job).restore() == 2
    assert_same_weights(job[0], original_after(2))


def test_abandoned_folders_go_first_and_are_not_taken_for_the_latest(client, private, data):
    model, optimizer, checkpoints = saved_job(client, data, keep=3)
    checkpoints.restore("000001-step-1")
    shutil.copytree(data, copy := data.with_name("copy"), ignore=shutil.ignore_patterns("latest"))
    assert Checkpoints(copy, *launch(private)).restore() == 1
    for _ in range(2):
        train(model, optimizer, [batch(1)])
        checkpoints.save()
    assert listing(data) == ["000001-step-1", "000004-step-2", "000005-step-3", "latest"]


def test_an_import_outlasts_the_checkpoint_of_a_launch_that_never_trained(client, private, data):
    Checkpoints(data, *launch(client)).restore()
    client.table("users.weight").assign([5], np.full((1, 4), 7.0))
    for each in (client, private):
        job = launch(each)
        assert Checkpoints(data, *job).restore() is None
        assert job[0].users.weight[5].tolist() == [7] * 4
        train(*job, [batch(0)])
        job[1].close()
    Checkpoints(data, *(job := launch(client))).restore()
    assert job[0].users.weight[5].tolist() == [7] * 4


def test_a_restore_leaves_the_unsaved_tables_of_another_job(client, private, data):
    saved_job(private, data)
    model, _ = launch(client, range(2))
    with raises("config_mismatch", "by another job.*nothing was restored"):
        Checkpoints(data, *launch(client)).restore()
    assert_same_weights(model, original_after(2))


def test_a_save_leaves_another_models_directory(client, data):
    saved_job(client, data, 1)
    with pytest.raises(ValueError, match=r"another model's.*nothing was saved"):
        saved_job(client, data, prefix="second.")
    assert listing(data) == ["000001-step-1", "latest"]


def test_going_back_to_before_a_table_names_the_one_to_drop(client, data):
    for features in ("a", "ab"):
        model, optimizer, checkpoints = growing(client, data, features)
        checkpoints.restore(strict=False)
        with optimizer:
            train(model, optimizer, STEPS)
        checkpoints.save(features, name=features)
    with raises("config_mismatch", r"nothing was restored.*drop\('tables.b.weight'\)"):
        growing(client, data, "ab")[2].restore("a", strict=False)
    assert model.tables.a.table.step == 6
    client.drop("tables.b.weight")
    model, optimizer, checkpoints = growing(client, data, "ab")
    assert checkpoints.restore("a", strict=False) == "a"
    train(model, optimizer, STEPS)
    assert model.tables.a.table.step == 6


@pytest.mark.parametrize("dense_on_server", [False, True])
def test_a_checkpoint_goes_under_another_prefix(client, data, dense_on_server):
    first, *_ = saved_job(client, data, prefix="a.", dense_on_server=dense_on_server)
    checkpoints = Checkpoints(
        data, *(job := launch(client, prefix="b.", dense_on_server=dense_on_server))
    )
    with pytest.raises(ValueError, match=r"had the name 'a\."):
        checkpoints.restore()
    assert checkpoints.restore(strict=False) == 3
    train(*job, [batch(3)])
    assert_same_weights(job[0], original_after(4))
    assert_same_weights(first, original_after(3))


@pytest.mark.parametrize("includes", [(None, "users"), ("users", None)])
def test_a_weight_that_has_changed_sides_never_starts_untrained(client, private, data, includes):
    saved_job(client, data, include=includes[0])
    with pytest.raises(ValueError, match=r"'tags\.weight' has moved to or from the servers"):
        Checkpoints(data, *launch(private, include=includes[1])).restore(strict=False)


def large(client, data, rows):
    model = nn.Embedding(rows, 16)
    model, optimizer = distribute(model, optim.SGD(model.parameters(), 0.1), client)
    return model, optimizer, Checkpoints(data, model, optimizer)


def test_a_strict_restore_names_another_number_of_rows(client, private, data):
    large(client, data, 20)[2].save()
    with pytest.raises(ValueError, match="has 30 rows, not 20"):
        large(private, data, 30)[2].restore()


def test_no_delta_follows_a_base_that_was_damaged_between_two_launches(client, private, data):
    model, optimizer, checkpoints = large(client, data, 5000)
    checkpoints.save()
    part = max((data / "latest").glob("parts-*/*"), key=lambda each: each.stat().st_size)
    part.write_bytes(part.read_bytes()[:-1] + b"?")
    Checkpoints(data, model, optimizer).save("whole")
    copy, _, checkpoints = large(private, data, 5000)
    assert checkpoints.restore() == "whole"
    assert torch.equal(to_torch(copy).weight, to_torch(model).weight)
    (data / "latest/manifest.json").unlink()
    with raises("bad_checkpoint", "is damaged"):
        checkpoints.restore()


def test_a_reader_that_resumes_leaves_the_upload_of_a_run_that_is_connected(connect):  # noqa: F811
    model, optimizer = launch(connect())
    reader, _ = distribute(*make(rule="Adagrad", seed=1), connect(), resume=True)
    train(model, optimizer, [batch(0)])
    assert_same_weights(model, original_after(1))
    assert torch.equal(reader.users.weight.detach(), model.users.weight.detach())
