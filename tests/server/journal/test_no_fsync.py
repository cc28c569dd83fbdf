"""A server that answers before its disk has a change, and what a power cut makes of its files."""

import contextlib
import errno
import os
import random
import shutil
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire._disk import _files
from stepwire.log._records import records
from stepwire.log._writer import Kind
from stepwire.server.journal import _losses, _write_ahead_log
from stepwire.wire import Header, pack
from tests.support.sites import PATIENCE, ServerProcess, in_thread, raises, until

PAGE = 4096
KEYS = np.arange(100)


@pytest.fixture
def reboot(tmp_path, monkeypatch):
    def draw():
        (tmp_path / "boot_id").write_text(os.urandom(8).hex())

    monkeypatch.setattr(_losses, "_BOOT_ID", tmp_path / "boot_id")
    draw()
    return draw


@pytest.fixture
def seldom(monkeypatch):
    monkeypatch.setattr(_write_ahead_log, "_SYNC_EVERY_SECONDS", 3600)


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(_write_ahead_log, "_SYNC_EVERY_SECONDS", 0.005)


@pytest.fixture
def killed(running, data):
    """As `running`, but it leaves the files as a kill at the block's end would."""

    @contextlib.contextmanager
    def run(**options):
        with running(**options) as client:
            yield client
            left = shutil.copytree(data, data.with_name("left"))
        shutil.rmtree(data), left.rename(data)

    return run


def items(client):
    return client.table("items", 8, optimizer=sw.SGD(1), initializer=sw.Zeros())


def train(client, steps):
    with items(client).session() as session:
        for _ in range(steps):
            session.commit(KEYS, np.full((len(KEYS), 8), -1.0))


def whole_steps(client):
    table = client.table("items")
    assert (table.pull(KEYS) == table.step).all()
    return table.step


def is_doubted(client):
    try:
        client.table("items").session().close()
    except sw.StepwireError as refusal:
        if refusal.code != "state_lost":
            raise
        return True
    return False


@pytest.mark.parametrize("then_fsync", [False, True])
@pytest.mark.parametrize(
    ("fsync", "is_killed", "reboots", "doubted"),
    [
        (False, True, True, True),
        (False, True, False, False),
        (False, False, True, False),
        (True, True, True, False),
    ],
)
def test_only_a_machine_that_stops_under_it_brings_doubt(
    running, killed, reboot, seldom, fsync, is_killed, reboots, doubted, then_fsync, caplog
):
    with running(fsync=not fsync) as client:
        train(client, 1)
    with (killed if is_killed else running)(fsync=fsync) as client:
        train(client, 2)
    if reboots:
        reboot()
    for _ in range(2):
        caplog.clear()
        with running(fsync=then_fsync) as client:
            assert (whole_steps(client), is_doubted(client)) == (3, doubted)
        assert ("--accept-loss" in caplog.text) == doubted


def test_a_clean_stop_vouches_for_no_later_run(running, killed, reboot, seldom, data):
    with running(fsync=False) as client:
        train(client, 1)
    with killed(fsync=False) as client:
        synced = {log: log.stat().st_size for log in data.glob("log-*")}
        train(client, 2)
    for log, size in synced.items():
        os.truncate(log, size)
    reboot()
    with running() as client:
        assert (whole_steps(client), is_doubted(client)) == (1, True)


def test_a_run_with_fsync_makes_a_killed_one_safe(running, killed, reboot, seldom):
    for fsync in (False, True):
        with killed(fsync=fsync) as client:
            train(client, 1)
    reboot()
    with running() as client:
        assert (whole_steps(client), is_doubted(client)) == (2, False)


@pytest.mark.parametrize("way", ["consent", "load", "drop"])
def test_each_way_out_of_doubt_lasts(running, killed, reboot, seldom, tmp_path, way):
    with killed(fsync=False) as client:
        train(client, 2)
        client.save(tmp_path / "saved")
    reboot()
    with killed(fsync=False) as client:
        client.save(tmp_path / "doubted")
        assert client.stats()[0]["tables"][0]["doubted"]
        raw = Header(session=9, dim=(table := client.table("items")).dim, learning_rate=1.0)
        with raises("state_lost", "accept-loss"):
            client.exchange("items", pack(raw, [1], np.ones((1, table.dim))))
        assert is_doubted(client)
    with killed(fsync=False, accept_loss=way == "consent") as client:
        assert is_doubted(client) == (way != "consent")
        if way == "load":
            client.load(tmp_path / "saved")
        elif way == "drop":
            client.drop("items")
        train(client, 1)
    with running() as client:
        assert (whole_steps(client), is_doubted(client)) == (1 if way == "drop" else 3, False)


def test_consent_does_not_let_a_running_job_skip_what_was_lost(running, killed, reboot, data):
    with contextlib.ExitStack() as stack:
        with killed(fsync=False):
            session = items(stack.enter_context(sw.connect(running.url, PATIENCE))).session()
            session.commit([1], np.ones((1, 8)))
        reboot()
        with ServerProcess(running.url, f"--data-dir={data}", "--no-fsync", "--accept-loss"):
            with pytest.raises(sw.StepwireError, match="lost"):
                session.commit([1], np.ones((1, 8)))
            assert not is_doubted(stack.enter_context(sw.connect(running.url, PATIENCE)))


class Disk:
    """Notes what each sync has made last, and copies the directory as a power cut may leave it."""

    def __init__(self, data, monkeypatch):
        self.data, self.sizes, self.names, self.threads = data, {}, set(), []
        self.lets_workers_sync = threading.Event()
        self.lets_workers_sync.set()
        monkeypatch.setattr(_files, "sync", self._sync)

    def _sync(self, file):
        if (thread := threading.current_thread().name).startswith("stepwire-worker"):
            assert self.lets_workers_sync.wait(PATIENCE)
        if (path := Path(os.readlink(f"/proc/self/fd/{file}"))) == self.data:
            self.names = set(os.listdir(path))
        elif path.name.startswith("log-"):
            self.sizes[path.name] = os.fstat(file).st_size
            self.threads.append(thread)

    def after_a_cut(self, target, rng):
        shutil.copytree(self.data, target, ignore=shutil.ignore_patterns(".*"))
        for log in target.glob("log-*"):
            if log.name not in self.names and rng.random() < 0.3:
                log.unlink()
                continue
            kept, synced = bytearray(log.read_bytes()), self.sizes.get(log.name, 0)
            loss = rng.choice([0, 0.1, 0.5, 1])
            for page in range(synced - synced % PAGE, len(kept), PAGE):
                if rng.random() < loss:
                    lost = slice(max(page, synced), page + PAGE)
                    kept[lost] = bytes(len(kept[lost]))
            log.write_bytes(kept[: rng.choice([None, synced, rng.randint(synced, len(kept))])])
        return target


@pytest.fixture
def disk(data, monkeypatch):
    return Disk(data, monkeypatch)


@pytest.mark.parametrize("compacts", [False, True])
def test_any_power_cut_leaves_a_whole_state(
    running, data, disk, reboot, seldom, compacts, stepwire, caplog
):
    rng, steps = random.Random(0), 3
    with running(fsync=False, log_bytes=50_000 if compacts else 1 << 30) as client:
        disk.lets_workers_sync.clear()
        train(client, steps)
        client.table("later", 1)
        while compacts and not (data / "log-0000000002").exists():
            train(client, 10)
            steps += 10
        train(client, 10)
        cuts = [disk.after_a_cut(data.with_name(f"cut {n}"), rng) for n in range(25)]
        disk.lets_workers_sync.set()
    reboot()
    found = set()
    for cut in cuts:
        shutil.rmtree(data), cut.rename(data)
        assert "every checksum matches" in stepwire("inspect", data)
        with running(fsync=False) as client:
            found.add(left := whole_steps(client))
            assert 3 <= left <= steps + 10
            assert is_doubted(client)
            assert client.table("later").dim == 1
        with running(fsync=False, accept_loss=True) as client:
            train(client, 1)
            assert whole_steps(client) == left + 1
    assert len(found) > 3
    assert ("follows records that are lost" in caplog.text) == compacts


@pytest.mark.parametrize("made_by", ["creation", "load"])
def test_no_power_cut_takes_a_table_away(running, killed, data, disk, reboot, seldom, made_by):
    with sw.connect("local://") as other:
        train(other, 0)
        other.save(saved := data.with_name("saved"))
    with killed(fsync=False) as client:
        if made_by == "load":
            client.load(saved)
        train(client, 2)
        synced = disk.sizes.copy()
    for name, size in synced.items():
        os.truncate(data / name, size)
    reboot()
    with running() as client:
        assert (whole_steps(client), is_doubted(client)) == (0, True)


def test_a_hole_brings_doubt_without_a_reboot_too(running, killed, data, seldom):
    with killed(fsync=False) as client:
        train(client, 5)
    log = data / "log-0000000001"
    third = [each for each in records(log) if each.kind == Kind.STEP][2]
    with log.open("r+b") as file:
        file.seek(third.start)
        file.write(bytes(100))
    with running() as client:
        assert (whole_steps(client), is_doubted(client)) == (2, True)


def is_marked(log):
    last = [*records(log)][-1]
    return last.kind == Kind.MARK and last.synced == last.start


def test_a_worker_syncs_and_what_it_has_synced_is_guarded(running, killed, data, disk, often):
    log = data / "log-0000000001"
    with killed(fsync=False) as client:
        items(client)
        disk.threads.clear()
        disk.lets_workers_sync.clear()
        train(client, 5)  # No step waits for the disk.
        disk.lets_workers_sync.set()
        until(partial(is_marked, log))
        assert {name.partition("_")[0] for name in disk.threads} == {"stepwire-worker"}
    whole = log.read_bytes()
    for record in [*records(log)][:-1]:
        log.write_bytes(whole[: record.start] + bytes(8) + whole[record.start + 8 :])
        with raises("data_damaged", log.name), running():
            pass


def test_a_log_that_was_synced_before_its_successor_is_guarded(running, killed, data, often):
    def refuse_states(source, target, real=_files.rename):
        if "state-" in str(target):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    with pytest.MonkeyPatch.context() as patch, killed(fsync=False, log_bytes=50_000) as client:
        patch.setattr(_files, "rename", refuse_states)
        while not (second := data / "log-0000000002").exists():
            train(client, 10)
        train(client, 1)
        until(lambda: is_marked(second) and not any(data.glob(".*")))
    os.truncate(data / "log-0000000001", 10_000)
    with raises("data_damaged", "log-0000000001"), running():
        pass


def test_a_sync_that_fails_stops_the_server(running, data, often, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    with sw.Server(running.url, data_dir=data, fsync=False) as server:
        with contextlib.suppress(sw.StepwireError), sw.connect(running.url, 0.5) as client:
            table = items(client)
            monkeypatch.setattr(_files, "sync", fail)
            table.assign([1], np.ones((1, 8)))
        with raises("file_error", "Input/output error"):
            in_thread(server.wait).result(PATIENCE)
