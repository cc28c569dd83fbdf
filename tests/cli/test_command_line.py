"""What every command has in common: help, and one line for a mistake."""

import argparse
import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import stepwire as sw
from stepwire.cli import _parser, main
from tests.support.commands import COMMAND, PIPES, run
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, until

(_SUBPARSERS,) = [a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction)]
COMMANDS = _SUBPARSERS.choices


def exits(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    return caught.value.code, *capsys.readouterr()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_argument(capsys, name):
    assert f"\n    {name} " in exits(capsys, "--help")[1]
    status, out, err = exits(capsys, name, "--help")
    assert (status, err) == (0, "")
    assert out.startswith(f"usage: stepwire {name} ")
    assert COMMANDS[name].description
    assert [action.dest for action in COMMANDS[name]._actions if not action.help] == []


@pytest.mark.parametrize("name", [*COMMANDS, "stat"])
def test_wrong_usage_is_one_plain_line(capsys, name):
    status, out, err = exits(capsys, name, "--no\nsuch\x1b")
    assert (status, out) == (2, "")
    assert err.endswith("--help`\n")
    assert err[:-1].isprintable()


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:7070",
        "tcp:/127.0.0.1:7070",
        "tpc://127.0.0.1:7070",
        "tcp://127.0.0.1",
        "tcp://127.0.0.1:70700",
        "tcp://127.0.0.1:7070/items",
        "tcp://::1:7070",
        "tcp://127.0..1:7070",
        "shm://",
        "shm://a/b",
        "rdma://127.0.0.1",
    ],
)
def test_a_mistyped_url_says_what_was_expected(stepwire, tmp_path, url):
    (tmp_path / "rows.txt").write_text("1\t0.5\n")
    for arguments in (
        ["serve", "--listen", url],
        ["stats", url],
        ["abort", url, "items"],
        ["drop", url, "items"],
        ["bench", url, "--workload=tiny"],
        ["export", "items", "out.safetensors", "--server", url],
    ):
        said = stepwire.fails(*arguments)
        assert repr(url) in said
        assert "://HOST:PORT" in said or "shm://NAME" in said


@pytest.mark.parametrize(
    ("line", "urls", "table"),
    [
        ("--timeout 1 a b items", ["a", "b"], "items"),
        ("a --timeout 1 b items", ["a", "b"], "items"),
        ("a b --timeout 1 items", ["a", "b"], "items"),
        ("a b items --timeout 1", ["a", "b"], "items"),
        ("--timeout 1 -- -items", [], "-items"),
        ("a --timeout 1 -- -items", ["a"], "-items"),
    ],
)
def test_a_flag_may_stand_anywhere(line, urls, table):
    options = _parser().parse_args(["drop", *line.split()])
    assert (options.urls, options.table, options.timeout) == (urls, table, 1)


def test_a_forgotten_argument_is_named(stepwire, monkeypatch):
    monkeypatch.delenv("STEPWIRE_SERVERS")
    assert "STEPWIRE_SERVERS" in stepwire.fails("stats")
    assert "then the table's name" in stepwire.fails("abort", "shm://demo")
    assert "timeout must be" in stepwire.fails("stats", "shm://demo", "--timeout=nan")
    assert "max_memory must be" in stepwire.fails(
        "serve", "--listen=shm://demo", "--max-memory", "9" * 400
    )


def test_a_metrics_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run("serve", "--listen", fresh_url("shm"), "--metrics", address)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith(f"stepwire: {address} is in use")


@pytest.mark.parametrize("arguments", ["--help", "doctor"])
def test_a_closed_pipe_is_quiet(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    result = run(arguments, stdout=writing, env=buffered)
    os.close(writing)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")


def test_a_full_disk_under_the_output_is_one_line():
    with open("/dev/full", "w") as full:
        result = run("doctor", stdout=full)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "No space left" in result.stderr


def to_the_group(process):
    os.killpg(process.pid, signal.SIGINT)


def to_another_thread(process):
    """This leaves the main thread asleep, as a signal that comes just before its wait does."""
    threads = Path(f"/proc/{process.pid}/task")
    until(lambda: (threads / f"{process.pid}/stat").read_text().rpartition(") ")[2][0] == "S")
    others = {int(each.name) for each in threads.iterdir()} - {process.pid}
    os.kill(max(others), signal.SIGINT)


@contextlib.contextmanager
def ctrl_c_ends(*arguments, press=to_the_group, saying=""):
    """Sends it when the block ends."""
    with subprocess.Popen(
        [COMMAND, *arguments],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        process_group=0,
        **PIPES,
    ) as process:
        try:
            yield
            press(process)
            out, err = process.communicate(timeout=PATIENCE)
            assert out == ""
            assert re.fullmatch(f"stepwire: interrupted{saying}\n", err), err
            assert process.returncode == 128 + signal.SIGINT
        finally:
            process.kill()


@pytest.mark.parametrize("press", [to_the_group, to_another_thread])
@pytest.mark.parametrize("command", ["stats", "doctor"])
def test_silent_servers_are_asked_side_by_side_until_ctrl_c(command, press):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        urls = [f"tcp://127.0.0.1:{each.getsockname()[1]}" for each in silent]
        with ctrl_c_ends(command, *urls, "--timeout=inf", press=press):
            for each in silent:
                each.settimeout(PATIENCE)
                stack.enter_context(each.accept()[0])


def test_a_mistaken_url_is_told_without_waiting_for_the_servers_after_it():
    result = run("stats", "tcp://127.0.0.1:port", fresh_url("shm"), "--timeout=inf")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


def test_ctrl_c_in_mid_benchmark_leaves_no_table():
    with sw.Server(fresh_url("shm")) as server, sw.connect(server.urls, PATIENCE) as client:
        with ctrl_c_ends("bench", *server.urls, "--workload=wide", "--max-rows=1000"):
            until(lambda: any(table["session"] for table in client.stats()[0]["tables"]))
        assert client.stats()[0]["tables"] == []


def test_ctrl_c_ends_a_benchmark_whose_server_has_stopped():
    bench = [
        "bench",
        url := fresh_url("shm"),
        "--workload=wide",
        "--max-rows=1000",
        "--timeout=inf",
    ]
    with (
        ServerProcess(url) as server,
        sw.connect(url, PATIENCE) as client,
        contextlib.ExitStack() as stack,
        ctrl_c_ends(*bench, saying="; `stepwire drop` removes the tables stepwire-bench-wide-.*"),
    ):
        until(lambda: any(table["session"] for table in client.stats()[0]["tables"]))
        stack.enter_context(server.frozen())
