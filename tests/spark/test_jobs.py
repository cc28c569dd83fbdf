"""The job that a rank's session gets when it names none. No cluster is needed to see it."""

import dataclasses
from unittest import mock

import pytest

import stepwire as sw


@pytest.mark.parametrize("named", ["", "nightly"])
def test_a_run_gives_its_ranks_the_drivers_job_or_in_sync_a_drawn_one(client, monkeypatch, named):
    from stepwire.spark._meter import Meter
    from stepwire.spark._rank import Task

    def job_of(**options):
        with client.table("t", 1).session(**options):
            return client.stats()[0]["tables"][0]["session"]["job"]

    monkeypatch.setenv("STEPWIRE_JOB", named)
    run, other_run = (Task(None, [], 1, 1, 1, None, None, {}, False, 0, 0) for _ in "12")
    monkeypatch.delenv("STEPWIRE_JOB")  # Executors do not have it.
    Meter().watch(client, mock.Mock(), dataclasses.replace(run, retry=1).job)
    assert job_of() == job_of(mode=sw.Sync()) == (named or run.drawn_job) != other_run.drawn_job
    assert (job_of(mode=sw.Async()), job_of(job="mine")) == (named or None, "mine")
