"""When a sync fails, Linux marks its pages clean. They read back, and never reach the disk."""

import collections
import subprocess
import sys
from pathlib import Path

import pytest

import stepwire as sw
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises, until


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("disk") / "traced_disk.so"
    source = Path(__file__).with_name("traced_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", built], check=True)
    return built


class Disk:
    """Runs servers on one data directory, and works out from their trace what the disk has."""

    def __init__(self, library, home):
        self.home, self.data, self.url = home, home / "data", fresh_url("shm")
        self.env = {"LD_PRELOAD": str(library), "DISK": str(home)}

    def serve(self, *flags):
        return ServerProcess(self.url, f"--data-dir={self.data}", *flags, env=self.env)

    def train(self, steps):
        with sw.connect(self.url, PATIENCE) as client:
            table = client.table("items", 1, optimizer=sw.SGD(1), initializer=sw.Zeros())
            session = table.session()
            for _ in range(steps):
                session.commit([1], [[-1.0]])
            return table.step, table.pull(1)[0]

    def fail_next_sync(self):
        (self.home / "fail").touch()

    def fail_a_step(self):
        with self.serve("--fsync") as server, sw.connect(self.url, PATIENCE) as client:
            self.train(2)
            session = client.table("items").session()
            self.fail_next_sync()
            pending = session.submit([1], [[-1.0]])
            assert server.wait(PATIENCE) == 1
            with raises("unreachable"):
                pending.wait(0.2)

    def fail_a_start(self):
        self.fail_next_sync()
        command = ["-m", "stepwire", "serve", "--listen", self.url, "--fsync", "--data-dir"]
        run = {"capture_output": True, "text": True, "env": self.env, "timeout": PATIENCE}
        assert "Input/output" in subprocess.run([sys.executable, *command, self.data], **run).stderr

    def drop_the_cache(self, power_cut):
        """Zeroes what only the cache had. Without a power cut, dirty bytes get written first."""
        dirty, lost = collections.defaultdict(set), collections.defaultdict(set)
        for line in (self.home / "trace").read_text().splitlines():
            event, (inode, start, size) = line.split()[0], map(int, line.split()[1:])
            if event == "write":
                dirty[inode].update(range(start, start + size))
            else:
                taken = dirty.pop(inode, set())
                lost[inode] = lost[inode] | taken if event == "failure" else lost[inode] - taken
        for log in self.data.glob("log-*"):
            inode = log.stat().st_ino
            gone = lost[inode] | dirty[inode] if power_cut else lost[inode] - dirty[inode]
            log.write_bytes(bytes(b * (at not in gone) for at, b in enumerate(log.read_bytes())))


@pytest.fixture
def disk(library, tmp_path):
    return Disk(library, tmp_path)


@pytest.mark.parametrize("failed_starts", [0, 2])
def test_steps_after_a_failed_sync_survive_a_power_cut(disk, failed_starts):
    disk.fail_a_step()
    for _ in range(failed_starts):
        disk.fail_a_start()
    with disk.serve("--fsync"):
        assert disk.train(5) == (8, 8)
    disk.drop_the_cache(power_cut=True)
    with disk.serve():
        assert disk.train(0) == (8, 8)


def test_a_restart_without_fsync_does_not_build_on_lost_bytes_either(disk):
    disk.fail_a_step()
    with disk.serve():
        assert disk.train(5) == (8, 8)
    disk.drop_the_cache(power_cut=False)
    with disk.serve():
        assert disk.train(0) == (8, 8)


def test_turning_fsync_on_makes_the_whole_log_last(disk):
    with disk.serve():
        disk.train(3)
    disk.fail_a_start()
    with disk.serve("--fsync"):
        assert disk.train(5) == (8, 8)
    disk.drop_the_cache(power_cut=True)
    with disk.serve():
        assert disk.train(0) == (8, 8)


def test_a_restart_with_fsync_writes_only_the_last_record_again(disk):
    with disk.serve("--fsync"):
        disk.train(50)
    (disk.home / "trace").unlink()
    with disk.serve("--fsync"):
        events = [line.split() for line in (disk.home / "trace").read_text().splitlines()]
    step_bytes = 24 + 48 + 32 + 12 + 4
    assert [int(size) for event, _, _, size in events if event == "write"] == [step_bytes]


def test_a_compaction_whose_sync_fails_keeps_its_log_bound_for_the_disk(disk, capfd):
    with disk.serve("--limit=log_bytes=2000"):
        disk.fail_next_sync()
        steps = 0
        while not (disk.data / "log-0000000002").exists():
            steps, _ = disk.train(100)
        until(lambda: "a compaction failed" in capfd.readouterr().err)
        assert disk.train(5) == (steps + 5, steps + 5)
    disk.drop_the_cache(power_cut=False)
    with disk.serve():
        assert disk.train(0) == (steps + 5, steps + 5)


def test_steps_of_several_sessions_share_a_sync_and_a_power_cut_may_tear_any(disk):
    with disk.serve("--fsync") as server, sw.connect(disk.url, PATIENCE) as client:
        sessions = [client.table(f"t{n}", 1).session() for n in range(5)]
        [log] = disk.data.glob("log-*")
        with server.frozen():
            start, traced = log.stat().st_size, len((disk.home / "trace").read_text())
            pending = [each.submit([1], [[1.0]]) for each in sessions]
        assert [each.wait() for each in pending] == [0] * 5
        events = (disk.home / "trace").read_text()[traced:].splitlines()
        assert [each.split()[0] for each in events] == ["write"] * 5 + ["sync"]
        server.kill()
    with log.open("r+b") as file:
        file.seek(start)
        file.write(bytes(8))
    with disk.serve("--fsync"), sw.connect(disk.url, PATIENCE) as client:
        assert [client.table(f"t{n}").step for n in range(5)] == [0] * 5


def test_no_reply_goes_out_before_the_sync_that_it_shares(disk):
    with disk.serve("--fsync") as server, sw.connect(disk.url, PATIENCE) as client:
        sessions = [client.table(f"t{n}", 1).session() for n in range(2)]
        with server.frozen():
            disk.fail_next_sync()
            pending = [sessions[0].submit([1], [[1.0]]), sessions[0].prefetch([1])]
            pending.append(sessions[1].submit([1], [[1.0]]))
        assert server.wait(PATIENCE) == 1
        for each in pending:
            with raises("unreachable"):
                each.wait(0.1)
