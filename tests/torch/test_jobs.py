"""What ranks find through their process group, such as the job of a session that names none."""

import contextlib
import os
import threading
import weakref

import pytest
import torch
from torch import distributed, nn

import stepwire as sw
from stepwire.torch import Embedding, Optimizer
from stepwire.torch.training import _ranks
from tests.client.shards import Shards
from tests.support.sites import raises, until
from tests.torch.models import train


@pytest.fixture
def shards(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with Shards(1) as made:
        yield made


@contextlib.contextmanager
def group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def job_after_a_step(client, **options):
    model = nn.Sequential(Embedding(client.table("t", 1)))
    model.forward = lambda: model[0](torch.tensor([1])).sum()
    train(model, Optimizer(model, resume=True, **options), [()])
    return client.stats()[0]["tables"][0]["session"]["job"]


def test_a_group_keeps_one_job_and_another_group_gets_in_only_once_it_has_died(shards):
    first, second = shards.connect(), shards.connect()
    with group():
        drawn = job_after_a_step(first)
        assert drawn == job_after_a_step(first) is not None
    with group():
        with raises("config_mismatch", drawn):
            job_after_a_step(second)
        first.close()
        until(lambda: second.stats()[0]["tables"][0]["session"]["disconnected"])
        assert job_after_a_step(second) not in (None, drawn)
    assert second.table("t").step == 3


def test_a_group_that_torchrun_has_restarted_outlasts_the_old_connections(shards, monkeypatch):
    with group():
        drawn = job_after_a_step(old := shards.connect())
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    with group():
        with raises("config_mismatch"):
            job_after_a_step(shards.connect(), timeout=0.3)
        (dying := threading.Timer(0.1, old.close)).start()
        assert job_after_a_step(shards.connect()) != drawn
        dying.join()


@pytest.mark.parametrize(
    ("inherited", "options", "job"),
    [
        ("", {"mode": sw.Async()}, None),
        ("", {"mode": sw.HalfAsync(1)}, None),
        ("nightly", {"mode": sw.Geo()}, "nightly"),
        ("nightly", {}, "nightly"),
        ("nightly", {"job": "mine"}, "mine"),
    ],
)
def test_no_job_is_drawn_outside_sync_or_over_a_name(shards, monkeypatch, inherited, options, job):
    monkeypatch.setenv("STEPWIRE_JOB", inherited)
    with group():
        assert job_after_a_step(shards.connect(), **options) == job


@pytest.mark.parametrize("collective", ["summed", "from_all", "from_rank_0"])
def test_gloo_holds_no_tensor_once_a_collective_has_returned(monkeypatch, collective):
    """One that gloo's thread frees while Python exits aborts the process."""

    def watched(real):
        def call(group, given, *rest):
            tensors.extend(map(weakref.ref, given))
            return real(group, given, *rest)

        return call

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name in ("allreduce", "broadcast"):
        real = getattr(distributed.ProcessGroup, name)
        monkeypatch.setattr(distributed.ProcessGroup, name, watched(real))
    given = (lambda: 1) if collective == "from_rank_0" else torch.ones(1)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # On one core, the caller often overtakes gloo's threads.
    try:
        with group():
            for _ in range(200):
                tensors = []
                getattr(_ranks, collective)(given, torch.device("cpu"))
                assert {each() for each in tensors} == {None}
    finally:
        os.sched_setaffinity(0, cores)
