"""`stepwire serve`, as a process."""

import contextlib
import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from tests.client.shards import die
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises

COMMAND = Path(sys.executable).with_name("stepwire")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def run(*arguments):
    return subprocess.run([COMMAND, *arguments], timeout=PATIENCE, **PIPES)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)
def test_it_prints_each_url_and_stops_cleanly_in_mid_step(stop):
    shm = fresh_url("shm")
    command = [COMMAND, "serve", "--listen", shm, "--listen", "tcp://127.0.0.1:0"]
    # A shell's background job inherits an ignored SIGINT, unlike a terminal's.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, **PIPES) as server, contextlib.ExitStack() as stack:
        signal.signal(signal.SIGINT, before)
        stack.callback(server.kill)
        lines = [server.stdout.readline() for _ in range(2)]
        assert lines[0] == f"listening on {shm}\n"
        assert lines[1].startswith("listening on tcp://127.0.0.1:")
        for rank, line in enumerate(lines):
            stack.callback(die, client := sw.connect(line.split()[-1]))
            client.table("items", 1).session(rank, 3).submit([7], [[1.0]])
        server.send_signal(stop)
        assert server.communicate(timeout=PATIENCE) == ("", "")
    assert server.returncode == 0
    sw.Server(shm).close()


@pytest.mark.parametrize("leader_comes", [True, False])
def test_a_follower_announces_itself_only_when_it_can_answer(leader_comes):
    leader, url = fresh_url("shm"), fresh_url("shm")
    command = [COMMAND, "serve", "--listen", url, "--follow", leader]
    with subprocess.Popen(command, **PIPES) as follower, contextlib.ExitStack() as stack:
        stack.callback(follower.kill)
        assert leader in next(line for line in follower.stderr if "waiting for a whole" in line)
        if leader_comes:
            stack.enter_context(sw.Server(leader))
            assert follower.stdout.readline() == f"listening on {url}\n"
            sw.connect(url, PATIENCE).close()
        follower.terminate()
        assert (follower.wait(PATIENCE), follower.stdout.read()) == (0, "")


def test_a_server_says_whether_it_is_ready():
    leader = fresh_url("shm")
    with sw.Server(fresh_url("shm"), follow=leader) as follower:
        assert not follower.wait_ready(0.01)
        with sw.Server(leader) as server:
            assert server.wait_ready()
            assert follower.wait_ready()
    assert not follower.wait_ready()


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--listen", "ftp://host"], "ftp"),
        (["--listen", "tcp://127.0.0.1"], "port"),
        (["--listen", "tcp://127.0.0.1:0", "--threads", "0"], "threads must be from 1"),
        (["--listen", "tcp://127.0.0.1:0", "--limit", "chunk_bytes=1"], "chunk_bytes must be"),
    ],
)
def test_a_mistake_is_one_line(flags, says):
    result = run("serve", *flags)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("stepwire: ")
    assert says in result.stderr


def test_a_busy_address_is_one_line():
    with sw.Server("tcp://127.0.0.1:0") as server:
        result = run("serve", "--listen", fresh_url("shm"), "--listen", server.urls[0])
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.endswith("[address_in_use]\n")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [([], "COMMAND"), (["serve"], "--listen"), (["serve", "--limit", "size=1"], "held_bytes")],
)
def test_wrong_usage(arguments, says):
    result = run(*arguments)
    assert result.returncode == 2
    assert says in result.stderr.splitlines()[-1]


def test_version():
    assert run("--version").stdout == f"stepwire {version('stepwire')}\n"


def test_limits():
    flags = "--limit", "held_bytes=4096", "--limit", "frame_bytes=300000"
    with ServerProcess(fresh_url("shm"), *flags) as server, sw.connect(server.url) as client:
        table = client.table("items", 1)
        with raises("limit_exceeded", "frame_bytes"):
            table.pull(np.arange(40_000))
        with raises("limit_exceeded", "4,096 bytes"):
            table.session().commit(np.arange(1000), np.ones((1000, 1)))


def test_threads():
    def count(threads):
        with ServerProcess(fresh_url("shm"), "--threads", threads) as server:
            return len(os.listdir(f"/proc/{server.pid}/task"))

    assert count("6") - count("1") == 5
