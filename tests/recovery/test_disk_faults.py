"""A failed append stops the server before it answers. A failed fold loses nothing."""

import errno
import itertools
import resource
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

import stepwire as sw
from stepwire.store import _files
from stepwire.testing._waits import in_thread, until
from tests.recovery import jobs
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


def test_with_fsync_no_step_is_acknowledged_before_its_sync(data, tmp_path):
    library, trigger = tmp_path / "failing_sync.so", tmp_path / "now"
    source = Path(__file__).with_name("failing_sync.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    env = {"LD_PRELOAD": str(library), "FAIL_ONCE_THERE_IS": str(trigger)}
    with (
        ServerProcess(fresh_url("shm"), f"--data-dir={data}", "--fsync", env=env) as server,
        sw.connect(server.url, PATIENCE) as client,
    ):
        session = client.table("items", 1).session()
        assert session.commit([1], [[1.0]]) == 0
        trigger.touch()
        pending = session.submit([1], [[1.0]])
        assert server.wait(PATIENCE) == 1
        with raises("unreachable"):
            pending.wait(0.2)


class Faults:
    """Counts the writes, syncs and renames, and calls `before` ahead of each."""

    def __init__(self, monkeypatch, before):
        self.count = itertools.count()
        for name in ("write", "sync", "rename"):
            monkeypatch.setattr(_files, name, partial(self._call, before, getattr(_files, name)))

    def _call(self, before, real, *arguments):
        before(next(self.count))
        return real(*arguments)


def test_each_write_sync_and_rename_of_a_fold_may_fail(running, data, caplog):
    want = jobs.undisturbed(partial(jobs.train, steps=70))
    with running() as client:
        jobs.train(client, 69)
    before = shutil.copytree(data, data.with_name("before"))
    for failing in itertools.count():
        failed = []

        def fail(number, failing=failing, failed=failed):
            if number == failing:
                failed.append(number)
                raise OSError(errno.ENOSPC, "No space left on device")

        caplog.clear()
        shutil.rmtree(data), shutil.copytree(before, data)
        with pytest.MonkeyPatch.context() as monkeypatch, running(log_bytes=1) as client:
            Faults(monkeypatch, fail)
            jobs.train(client, 1)
            until(lambda failed=failed: failed or not (data / "log-0000000001").exists())
            assert jobs.state(client) == want
        assert ("No space left" in caplog.text) == bool(failed)
        with running() as client:
            assert jobs.state(client) == want
        if not failed:
            break
    assert failing >= 8


def test_a_crash_may_come_at_any_point_of_a_fold(running, data, tmp_path, monkeypatch):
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


def copy(source, target):
    subprocess.run(["cp", "-r", source, target], check=False)  # Other threads are writing.
