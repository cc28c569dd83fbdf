"""`Checkpoints`, which keeps the dense state and the tables together."""

import fcntl
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import stepwire as sw
from stepwire._disk import _files
from stepwire.torch import Checkpoints, distribute
from tests.support.ctrl_c import assert_ctrl_c_ends
from tests.support.sites import fresh_url, raises
from tests.support.torchrun import environment
from tests.torch.models import assert_same_weights, batch, make, train


@pytest.fixture
def job(client, data):
    def start(rule="Adagrad", keep=3, on=client, **options):
        model, optimizer = distribute(*make(rule), on, **options)
        return model, optimizer, Checkpoints(data, model, optimizer, keep)

    return start


def original_after(steps, rule="Adagrad"):
    original, stock = make(rule)
    train(original, stock, map(batch, range(steps)))
    return original


def listing(data):
    return sorted(each.name for each in data.iterdir() if not each.name.startswith("."))


@pytest.mark.parametrize("dense_on_server", [False, True])
@pytest.mark.parametrize("rule", ["Adagrad", "SparseAdam"])
def test_a_job_goes_on_from_its_last_save_on_empty_servers_too(job, rule, dense_on_server):
    model, optimizer, checkpoints = job(rule, dense_on_server=dense_on_server)
    assert checkpoints.restore() is None
    train(model, optimizer, map(batch, range(3)))
    checkpoints.save({"next": 3, "é": torch.ones(1)})
    train(model, optimizer, [batch(99)])
    with sw.connect("local://") as empty:
        for each in (
            (model, optimizer, checkpoints),
            job(rule, 3, empty, dense_on_server=dense_on_server),
        ):
            assert each[2].restore() == {"next": 3, "é": torch.ones(1)}
            train(*each[:2], map(batch, range(3, 6)))
            assert_same_weights(each[0], original_after(6, rule))


def test_a_save_that_does_not_wait_has_the_step_at_which_it_was_called(job):
    model, optimizer, checkpoints = job()
    train(model, optimizer, map(batch, range(2)))
    checkpoints.save(2, wait=False)
    train(model, optimizer, map(batch, range(2, 9)))
    checkpoints.wait()
    assert checkpoints.restore() == 2
    assert_same_weights(model, original_after(2))


@pytest.mark.parametrize("is_seen", [False, True])
def test_closing_the_client_raises_a_failed_save_that_nobody_waited_for(job, client, data, is_seen):
    checkpoints = job()[2]
    (data / "latest" / "in the way").mkdir(parents=True)
    checkpoints.save(wait=False)
    with raises("file_error", "Is a directory"):
        (checkpoints.wait if is_seen else client.close)()
    client.close()


def test_ctrl_c_ends_the_wait_for_a_save_which_goes_on(job, monkeypatch):
    checkpoints, may_write, write = job()[2], threading.Event(), _files.write_file
    monkeypatch.setattr(_files, "write_file", lambda *given: may_write.wait() and write(*given))
    checkpoints.save(7, wait=False)
    try:
        assert_ctrl_c_ends(checkpoints.wait)
    finally:
        may_write.set()
    assert checkpoints.restore() == 7


def test_a_death_before_the_first_save_goes_back_to_step_0(job):
    model, optimizer, checkpoints = job()
    checkpoints.restore()
    with optimizer:
        train(model, optimizer, [batch(0)])
    model, optimizer, checkpoints = job()
    assert checkpoints.restore() is None
    assert_same_weights(model, original_after(0))


def test_trained_tables_with_no_checkpoint_are_not_wiped(job, data):
    model, optimizer, _ = job()
    with optimizer:
        train(model, optimizer, [batch(0)])
    digest = model.users.table.digest()
    with raises("no_checkpoint", "has had 1 steps.*client.drop"):
        job()[2].restore()
    assert (model.users.table.digest(), data.exists()) == (digest, False)


def test_it_keeps_the_last_few_and_the_named_and_goes_back_to_any(job, data):
    model, optimizer, checkpoints = job(keep=2)
    for step in range(5):
        train(model, optimizer, [batch(step)])
        checkpoints.save(step + 1, name="best" if step in (0, 1) else None)
    assert listing(data) == ["000002-step-2", "000004-step-4", "000005-step-5", "best", "latest"]
    for name, steps in (("000004-step-4", 4), ("best", 2), (None, 2)):
        assert checkpoints.restore(name) == steps
        assert_same_weights(model, original_after(steps))
    for name in ("worst", "..", "/"):
        with raises("no_checkpoint", "it has .*'best'"):
            checkpoints.restore(name)


def test_another_models_tables_are_left_alone(job, client):
    other = client.table("other", 1)
    checkpoints = job()[2]
    checkpoints.save()
    other.assign([1], np.ones((1, 1)))
    checkpoints.restore()
    assert len(other) == 1
    with pytest.raises(ValueError, match="another model's"):
        job(prefix="second.")[2].restore()


def test_bad_input_and_damage_change_nothing(job, data):
    model, optimizer, checkpoints = job()
    checkpoints.save("kept")
    train(model, optimizer, [batch(0)])
    with pytest.raises(TypeError, match="extra can have"):
        checkpoints.save(np.ones(2))
    for name in ("latest", "../up", "1st", ""):
        with pytest.raises(ValueError, match="a name is"):
            checkpoints.save(name=name)
    with (data / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(sw.StepwireError, match="another job is using it"):
            checkpoints.save()
    assert listing(data) == ["000001-step-0", "latest"]
    (data / "latest" / "model.pt").write_bytes(b"")
    with raises("bad_checkpoint", "is damaged"):
        checkpoints.restore()
    assert_same_weights(model, original_after(1))


def test_a_restore_is_the_way_out_of_a_failed_session(job):
    model, optimizer, checkpoints = job()
    checkpoints.restore()
    train(model, optimizer, [batch(7)])
    model.users.table.abort()
    with pytest.raises(sw.SessionFailed):
        train(model, optimizer, [batch(8)])
    checkpoints.restore()
    train(model, optimizer, map(batch, range(2)))
    assert_same_weights(model, original_after(2))


def test_after_kills_at_random_moments_every_restore_gives_a_matching_pair(tmp_path):
    with sw.Server(fresh_url("shm")) as first, sw.Server(fresh_url("tcp")) as second:
        ended = subprocess.run(
            [sys.executable, "-m", "tests.torch.killed_job", tmp_path, "24"],
            env=environment(*first.urls, *second.urls),
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
    assert (ended.returncode, ended.stdout) == (0, "elsewhere, in a save\n"), ended.stderr
