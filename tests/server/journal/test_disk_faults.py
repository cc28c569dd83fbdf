"""A failed append stops the server before it answers. A failed compaction loses nothing."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

import stepwire as sw
from stepwire._disk import _files
from stepwire.testing._waits import in_thread, until
from tests.server.journal import jobs
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises


@pytest.mark.parametrize("room", [0, 10, 100_000])
def test_a_full_disk_stops_the_server_and_the_job_goes_on_after_a_restart(data, capfd, room):
    url = fresh_url("shm")
    with ServerProcess(url, f"--data-dir={data}") as full, sw.connect(url, PATIENCE) as client:
        jobs.train(client, 2)
        (log,) = data.glob("log-*")
        resource.prlimit(full.pid, resource.RLIMIT_FSIZE, [log.stat().st_size + room] * 2)
        job = in_thread(jobs.train, client, 10)
        assert full.wait(PATIENCE) == 1
        with ServerProcess(url, f"--data-dir={data}"):
            job.result()
            assert jobs.state(client) == jobs.undisturbed(partial(jobs.train, steps=12))
    errors = capfd.readouterr().err
    assert "stepwire: cannot append to" in errors
    assert "File too large" in errors
    assert "Traceback" not in errors


class Faults:
    """Counts the writes, syncs and renames, and calls `before` ahead of each."""

    def __init__(self, monkeypatch, before):
        self.count = itertools.count()
        for name in ("write", "sync", "rename"):
            monkeypatch.setattr(_files, name, partial(self._call, before, getattr(_files, name)))

    def _call(self, before, real, *arguments):
        before(next(self.count))
        return real(*arguments)


def test_each_write_sync_and_rename_of_a_compaction_may_fail(running, data, caplog):
    want = jobs.undisturbed(partial(jobs.train, steps=70))
    with running() as client:
        jobs.train(client, 70)
    stops, before = 0, shutil.copytree(data, data.with_name("before"))
    for failing in itertools.count():
        failed = []

        def fail(number, failing=failing, failed=failed):
            if number == failing:
                failed.append(number)
                raise OSError(errno.ENOSPC, "No space left on device")

        caplog.clear()
        shutil.rmtree(data), shutil.copytree(before, data)
        with running(log_bytes=1) as client, pytest.MonkeyPatch.context() as monkeypatch:
            Faults(monkeypatch, fail)
            with contextlib.suppress(sw.StepwireError), sw.connect(running.url, 0.5) as other:
                other.table("trigger", 1)
            until(lambda: "No space left" in caplog.text or not (data / "log-0000000001").exists())
            stops += (has_stopped := "The server has stopped" in caplog.text)
            assert has_stopped or jobs.state(client) == want
        assert ("No space left" in caplog.text) == bool(failed)
        with running() as client:
            assert jobs.state(client) == want
        if not failed:
            break
    # Only the syncs of the two logs, and of the new one's name, stop the server.
    assert failing >= 8
    assert stops == 3


def test_a_crash_may_come_at_any_point_of_a_compaction(running, data, tmp_path, monkeypatch):
    moments = []
    with running() as client:
        jobs.train(client, 69)
    with running(log_bytes=1) as client:
        Faults(monkeypatch, lambda n: moments.append(tmp_path / f"{n}") or copy(data, moments[-1]))
        client.table("trigger", 1)
        until(lambda: not (data / "log-0000000001").exists())
    monkeypatch.undo()
    assert len(moments) >= 8
    want = jobs.undisturbed(partial(jobs.train, steps=69))
    for moment in moments:
        shutil.rmtree(data), shutil.copytree(moment, data)
        with running() as client:
            assert jobs.state(client) == want
        assert not list(data.glob(".*"))


def test_a_compaction_goes_on_if_a_rename_fails_after_it_took_effect(running, data, monkeypatch):
    def replace_twice(source, target, real=os.replace):
        real(source, target)
        real(source, target)

    monkeypatch.setattr(os, "replace", replace_twice)
    with running(log_bytes=1) as client:
        jobs.train(client, 70)
        until(lambda: not (data / "log-0000000001").exists())
    with running() as client:
        assert jobs.state(client) == jobs.undisturbed(partial(jobs.train, steps=70))


def test_a_new_log_whose_rename_may_have_failed_is_not_left_behind(running, caplog):
    def rename_and_fail(source, target):
        os.replace(source, target)
        raise OSError(errno.EIO, "Input/output error")

    with running(log_bytes=1) as client, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(_files, "rename", rename_and_fail)
        jobs.train(client, 70)
    assert "a compaction failed" in caplog.text
    with running() as client:
        assert jobs.state(client) == jobs.undisturbed(partial(jobs.train, steps=70))


def test_a_server_that_stops_for_a_log_that_it_cannot_remove_starts_again(running, data):
    def rename_and_fail(source, target):
        os.replace(source, target)
        raise OSError(errno.EIO, "Input/output error")

    def unlink(path, missing_ok=False):
        raise OSError(errno.EIO, "Input/output error")

    with running() as client:
        jobs.train(client, 69)
    server = sw.Server(fresh_url("shm"), data_dir=data, limits=sw.Limits(log_bytes=1))
    with pytest.MonkeyPatch.context() as monkeypatch, contextlib.closing(server):
        monkeypatch.setattr(_files, "rename", rename_and_fail)
        monkeypatch.setattr(Path, "unlink", unlink)
        with contextlib.suppress(sw.StepwireError), sw.connect(server.urls[0], 0.5) as client:
            client.table("trigger", 1)
        with raises("file_error", "Input/output error"):
            in_thread(server.wait).result(PATIENCE)
    with running() as client:
        assert jobs.state(client) == jobs.undisturbed(partial(jobs.train, steps=69))


def test_old_logs_stay_until_the_state_that_replaces_them_has_been_synced(running, data):
    def fail_once_there_is_a_state(path, real=_files.sync_directory):
        if path == data and any(data.glob("state-*")):
            raise OSError(errno.EIO, "Input/output error")
        real(path)

    with running() as client:
        jobs.train(client, 70)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(_files, "sync_directory", fail_once_there_is_a_state)
        with running(log_bytes=1) as client:
            client.table("trigger", 1)
            until(lambda: any(data.glob("state-*")))
        with raises("file_error", "Input/output error"), running():
            pass
    assert (data / "log-0000000001").exists()


def copy(source, target):
    subprocess.run(["cp", "-r", source, target], check=False)  # Other threads are writing.
