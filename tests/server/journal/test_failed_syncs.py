"""When a sync fails, Linux marks its pages clean. They read back, and never reach the disk."""

import collections
import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises, until


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("disk") / "traced_disk.so"
    source = Path(__file__).with_name("traced_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", built], check=True)
    return built


Event = collections.namedtuple("Event", "kind inode start size thread")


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

    def events(self):
        lines = map(str.split, (self.home / "trace").read_text().splitlines())
        return [Event(kind, *map(int, numbers)) for kind, *numbers in lines]

    @contextlib.contextmanager
    def traced(self):
        """Gives a list, which gets the events of the block as that ends."""
        before = len(self.events())
        yield (events := [])
        events += self.events()[before:]

    def fail_next_sync(self):
        (self.home / "fail").touch()

    def fail_a_step(self):
        with self.serve() as server, sw.connect(self.url, PATIENCE) as client:
            self.train(2)
            session = client.table("items").session()
            self.fail_next_sync()
            pending = session.submit([1], [[-1.0]])
            assert server.wait(PATIENCE) == 1
            with raises("unreachable"):
                pending.wait(0.2)

    def fail_a_start(self):
        self.fail_next_sync()
        command = ["-m", "stepwire", "serve", "--listen", self.url, "--data-dir"]
        run = {"capture_output": True, "text": True, "env": self.env, "timeout": PATIENCE}
        assert "Input/output" in subprocess.run([sys.executable, *command, self.data], **run).stderr

    def drop_the_cache(self, power_cut):
        """Zeroes what only the cache had. Without a power cut, dirty bytes get written first."""
        dirty, lost = collections.defaultdict(set), collections.defaultdict(set)
        for event, inode, start, size, _ in self.events():
            if event in ("write", "direct"):
                dirty[inode].update(range(start, start + size))
            elif event != "refusal":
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
    with disk.serve():
        assert disk.train(5) == (8, 8)
    disk.drop_the_cache(power_cut=True)
    with disk.serve():
        assert disk.train(0) == (8, 8)


def test_a_restart_without_fsync_does_not_build_on_lost_bytes_either(disk):
    disk.fail_a_step()
    with disk.serve("--no-fsync"):
        assert disk.train(5) == (8, 8)
    disk.drop_the_cache(power_cut=False)
    with disk.serve():
        assert disk.train(0) == (8, 8)


def test_turning_fsync_on_makes_the_whole_log_last(disk):
    with disk.serve("--no-fsync"):
        disk.train(3)
    disk.fail_a_start()
    with disk.serve():
        assert disk.train(5) == (8, 8)
    disk.drop_the_cache(power_cut=True)
    with disk.serve():
        assert disk.train(0) == (8, 8)


def test_a_restart_with_fsync_writes_only_the_last_record_again(disk):
    with disk.serve():
        disk.train(50)
    with disk.traced() as events, disk.serve():
        pass
    step_bytes = 24 + 48 + 32 + 12 + 4
    assert [each.size for each in events if each.kind == "write"] == [step_bytes]


def test_a_start_writes_again_what_a_background_sync_has_failed_on(disk):
    with disk.serve("--no-fsync") as server:
        disk.train(3)
        disk.fail_next_sync()
        # Those steps may have been synced already, and an idle log is left alone.
        with contextlib.suppress(sw.StepwireError), sw.connect(disk.url, 0.5) as client:
            client.table("items").delete([2])
        assert server.wait(PATIENCE) == 1
    with disk.serve("--no-fsync"):
        assert disk.train(5) == (8, 8)
    disk.drop_the_cache(power_cut=False)
    with disk.serve():
        assert disk.train(0) == (8, 8)


def test_steps_of_several_sessions_share_a_sync_and_a_power_cut_may_tear_any(disk):
    with disk.serve() as server, sw.connect(disk.url, PATIENCE) as client:
        sessions = [client.table(f"t{n}", 1).session() for n in range(5)]
        [log] = disk.data.glob("log-*")
        start = log.stat().st_size
        with disk.traced() as events:
            with server.frozen():
                pending = [each.submit([1], [[1.0]]) for each in sessions]
            assert [each.wait() for each in pending] == [0] * 5
        assert [each.kind for each in events] == ["write"] * 5 + ["sync"]
        server.kill()
    with log.open("r+b") as file:
        file.seek(start)
        file.write(bytes(8))
    with disk.serve(), sw.connect(disk.url, PATIENCE) as client:
        assert [client.table(f"t{n}").step for n in range(5)] == [0] * 5


LARGE_STEP = np.arange(20_000), np.ones((20_000, 16), np.float32)


def test_a_large_step_goes_to_the_disk_while_its_rows_are_written(disk):
    with disk.serve("--threads=2") as server, sw.connect(disk.url, PATIENCE) as client:
        session = client.table("items", 16).session()
        with disk.traced() as events:
            session.commit([1], LARGE_STEP[1][:1])
        loop = events[-1].thread

        def is_synced_by_a_helper():
            with disk.traced() as events:
                session.commit(*LARGE_STEP)
            kinds = [each.kind for each in events]
            assert ("direct" in kinds, kinds[-1]) == (True, "sync")
            assert kinds.count("sync") == 1
            return events[-1].thread != loop

        until(is_synced_by_a_helper)  # The loop does what no helper has found a core for.
        disk.fail_next_sync()
        pending = session.submit(*LARGE_STEP)
        with raises("unreachable"):
            pending.wait(0.5)
        assert server.wait(PATIENCE) == 1


@pytest.mark.parametrize("is_refused", [False, True])
def test_records_of_any_size_and_place_survive_direct_writes(disk, is_refused):
    if is_refused:
        (disk.home / "indirect").touch()
    rng = np.random.default_rng(0)
    with disk.serve() as server, sw.connect(disk.url, PATIENCE) as client:
        session = (table := client.table("items", 13)).session()
        with disk.traced() as events:
            # A row has 60 bytes, so these lie around the least direct write and the buffer's size.
            for rows in (17_400, 1, 17_500, 69_830, 69_906, 3, 160_000):
                session.commit(np.arange(rows), rng.standard_normal((rows, 13)))
                client.table("x" * rows.bit_length(), 1)  # This moves the next record's start.
        digest = table.digest()
        server.kill()
    kinds = collections.Counter(each.kind for each in events)
    assert (kinds["refusal"], kinds["direct"] > 4) == (is_refused, not is_refused)
    with disk.serve(), sw.connect(disk.url, PATIENCE) as client:
        assert (client.table("items").step, client.table("items").digest()) == (7, digest)


def test_no_reply_goes_out_before_the_sync_that_it_shares(disk):
    with disk.serve() as server, sw.connect(disk.url, PATIENCE) as client:
        sessions = [client.table(f"t{n}", 1).session() for n in range(2)]
        with server.frozen():
            disk.fail_next_sync()
            pending = [sessions[0].submit([1], [[1.0]]), sessions[0].prefetch([1])]
            pending.append(sessions[1].submit([1], [[1.0]]))
        assert server.wait(PATIENCE) == 1
        for each in pending:
            with raises("unreachable"):
                each.wait(0.1)
