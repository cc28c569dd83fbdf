"""The directory of `Checkpoints`, and state_dicts that were saved beside a checkpoint."""

import shutil

import pytest
import torch

from tests.stored import jobs
from tests.stored.torch_job import Job

pytestmark = pytest.mark.parametrize("way", ["dense_here", "dense_on_server"])


@pytest.fixture
def copy(way, tmp_path):
    return shutil.copytree(jobs.HERE / "torch_d0a27aa" / way, tmp_path / "copy", symlinks=True)


@pytest.fixture
def wanted(way):
    return jobs.recorded("torch_d0a27aa")[way]


@pytest.fixture
def job(way, client):
    job = Job(client, way == "dense_on_server")
    with job.optimizer:
        yield job


@pytest.mark.parametrize(
    ("name", "saved", "steps"),
    [(None, "latest", 4), ("best", "best", 6), ("000001-step-2", "best", 6)],
)
def test_checkpoints_restores_and_trains_on(job, copy, wanted, name, saved, steps):
    job.scheduler.load_state_dict(job.checkpoints(copy / "run").restore(name))
    assert job.state() == wanted[saved]
    job.train(steps)
    assert job.state() == wanted["trained"]


def test_checkpoints_numbers_on_and_keeps_the_named_one(job, copy):
    checkpoints = job.checkpoints(run := copy / "run")
    job.scheduler.load_state_dict(checkpoints.restore())
    job.train(1)
    checkpoints.save()
    assert sorted(each.name for each in run.glob("0*")) == ["000001-step-2", "000003-step-5"]
    links = {each.name: str(each.readlink()) for each in run.iterdir() if each.is_symlink()}
    assert links == {"best": "000001-step-2", "latest": "000003-step-5"}


def test_state_dicts_load_and_train_on(job, copy, wanted, client):
    client.load(copy / "tables")
    for name, state in torch.load(copy / "state.pt").items():
        job.pieces()[name].load_state_dict(state)
    assert job.state() == wanted["latest"]
    job.train(4)
    assert job.state() == wanted["trained"]
