"""/metrics and /ready, on real listeners."""

import contextlib
import os
import re
import resource
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import stepwire as sw
from stepwire.server.metrics import _http
from tests.client.shards import KEYS, grads, seat, until_awaited
from tests.support.commands import COMMAND, PIPES, get, scrape
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises, until

ANY_PORT = "127.0.0.1:0"


@pytest.fixture(autouse=True)
def no_metrics_token(monkeypatch):
    monkeypatch.delenv("STEPWIRE_METRICS_TOKEN", raising=False)


@pytest.fixture
def server():
    with sw.Server(fresh_url("shm"), metrics=ANY_PORT, max_memory=1 << 30) as made:
        yield made


def test_the_metrics_are_the_stats_and_are_all_documented(server):
    with sw.connect(server.urls, PATIENCE) as client:
        table = client.table("items", 2)
        with table.session() as session:
            for _ in range(3):
                session.commit(KEYS, grads(1))
        pending = seat(table, 0, 3).submit(KEYS, grads(1))
        until_awaited(table, [1, 2])
        found, (stats,) = scrape(server.metrics_url), client.stats()[0]["tables"]
        want = {
            "table_rows": len(KEYS),
            "table_bytes": stats["bytes"],
            "steps_total": 3,
            "step_seconds_count": 3,
            "step_seconds_sum": stats["latency"]["total_seconds"],
            "session_ranks": 3,
            "session_awaited_ranks": 2,
            "session_unopened_ranks": 2,
            "session_disconnected_ranks": 0,
        }
        assert {name: found[f"stepwire_{name}", "items"] for name in want} == want
        assert found["stepwire_session_waiting_seconds", "items"] > 0
        assert found["stepwire_step_seconds_bucket", "+Inf", "items"] == 3
        assert (found["stepwire_ready",], found["stepwire_max_memory_bytes",]) == (1, 1 << 30)
        assert found["process_open_fds",] > 0
        page = (Path(__file__).parents[3] / "docs/guides/operating.md").read_text()
        with sw.Server(fresh_url("shm"), metrics=ANY_PORT, follow=server.urls[0]) as follower:
            until(lambda: get(follower.metrics_url, "/ready")[0] == 200)
            copied = scrape(follower.metrics_url)
        assert copied["stepwire_table_rows", "items"] == len(KEYS)
        assert 0 <= copied["stepwire_lag_seconds",] < PATIENCE
        names = {key[0] for key in found | copied if key[0].startswith("stepwire")}
        ours = {re.sub("_(bucket|count|sum)$", "", name) for name in names}
        assert ours == set(re.findall(r"^\| `(stepwire_\w+)`", page, re.M))
        table.abort()
        with raises("session_failed"):
            pending.wait()
        client.drop("items")
        assert not [key for key in scrape(server.metrics_url) if "items" in key]
    assert get(server.metrics_url, "/ready") == (200, "ready\n")
    assert get(server.metrics_url, "/")[0] == 404


def test_it_is_not_ready_until_it_has_recovered(data):
    data.mkdir()
    os.mkfifo(data / "lock")  # Opening it holds the server at the start of its recovery.
    flags = [f"--data-dir={data}", f"--metrics={ANY_PORT}", "--log-level=info"]
    command = [COMMAND, "serve", "--listen", fresh_url("shm"), *flags]
    with subprocess.Popen(command, **PIPES) as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        url = next(line for line in server.stderr if "metrics at" in line).split()[-1]
        status, text = get(url, "/ready")
        assert (status, "recovering" in text, scrape(url)["stepwire_ready",]) == (503, True, 0)
        stack.enter_context((data / "lock").open())
        assert server.stdout.readline().startswith("listening on ")
        assert server.stdout.readline() == f"metrics at {url}\n"
        assert get(url, "/ready")[0] == 200
        server.terminate()
        assert (server.communicate(timeout=PATIENCE), server.returncode) == (("", ""), 0)


def test_it_is_not_ready_after_a_disk_fault_and_the_library_prints_nothing(data):
    program = (
        "import sys, stepwire as sw\n"
        f"server = sw.Server(sys.argv[1], data_dir=sys.argv[2], metrics={ANY_PORT!r})\n"
        "print(server.metrics_url, flush=True), sys.stdin.read()"
    )
    url = fresh_url("shm")
    command = [sys.executable, "-c", program, url, data]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **PIPES) as server:
        metrics = server.stdout.readline().strip()
        assert get(metrics, "/ready")[0] == 200
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, [1, 1])
        with sw.connect(url, 2) as client, pytest.raises(sw.StepTimeout):
            client.table("items", 1)
        until(lambda: "has stopped" in get(metrics, "/ready")[1])
        assert (get(metrics, "/ready")[0], scrape(metrics)["stepwire_ready",]) == (503, 0)
        assert server.communicate(timeout=PATIENCE) == ("", "")


def test_it_is_not_ready_while_its_loop_is_stuck(monkeypatch):
    entered, release = threading.Event(), threading.Event()

    class Store:
        open = pull = close = staticmethod(lambda *_: 0)

        def apply(self, *_):
            entered.set(), release.wait(PATIENCE)

    with (
        sw.Server(fresh_url("shm"), store=Store(), metrics=ANY_PORT) as server,
        sw.connect(server.urls, PATIENCE) as client,
    ):
        pending = client.table("items", 2).session().submit(KEYS, grads(1))
        assert entered.wait(PATIENCE)
        with monkeypatch.context() as patch:
            patch.setattr(_http, "_LOOP_SECONDS_MAX", 0.05)
            status, text = get(server.metrics_url, "/ready")
        release.set(), pending.wait()
        assert (status, "has not answered" in text) == (503, True)
        assert scrape(server.metrics_url)["stepwire_steps_total", "items"] == 1


def test_a_token_guards_the_metrics_but_not_the_readiness(monkeypatch):
    monkeypatch.setenv("STEPWIRE_METRICS_TOKEN", "look")
    with pytest.raises(ValueError, match="must differ"):
        sw.Server(fresh_url("shm"), metrics=ANY_PORT, token="look")
    with sw.Server(fresh_url("shm"), metrics=ANY_PORT, token="touch") as server:
        assert get(server.metrics_url, "/metrics")[0] == 401
        for wrong in ("Bearer touch", "Bearer é", "look"):
            assert get(server.metrics_url, "/metrics", Authorization=wrong)[0] == 401
        assert scrape(server.metrics_url, Authorization="Bearer look")["stepwire_ready",] == 1
        assert get(server.metrics_url, "/ready")[0] == 200


def test_beyond_loopback_it_needs_its_own_token(private):
    program = (
        "import os, stepwire as sw\n"
        "def start(**options):\n"
        "    try: sw.Server('shm://open', metrics='0.0.0.0:0', **options).close(), print('ok')\n"
        "    except ValueError as refusal: print(refusal)\n"
        "start(), start(token='touch'), start(insecure=True)\n"
        "os.environ['STEPWIRE_METRICS_TOKEN'] = 'look'; start()"
    )
    lines = subprocess.check_output([*private(), sys.executable, "-c", program], text=True)
    assert ["STEPWIRE_METRICS_TOKEN" in line or line for line in lines.splitlines()] == [
        *(True, True),
        *("ok", "ok"),
    ]


@pytest.mark.parametrize(
    "address",
    [
        "9464",
        ":9464",
        "127.0.0.1",
        "127.0.0.1:99999",
        "http://127.0.0.1:1",
        "::1:9464",
        "127.0..1:1",
    ],
)
def test_a_mistyped_address_says_what_was_expected(address):
    with pytest.raises(ValueError, match="should look like HOST:PORT"):
        sw.Server(fresh_url("shm"), metrics=address)


def test_its_port_is_taken_while_it_runs_and_free_afterwards(server):
    address = urlsplit(server.metrics_url).netloc
    get(server.metrics_url, "/ready")
    with raises("address_in_use", address):
        sw.Server(fresh_url("shm"), metrics=address)
    server.close()
    sw.Server(server.urls, metrics=address).close()


def test_idle_connections_and_junk_shut_no_probe_out(server, capfd):
    address = "127.0.0.1", urlsplit(server.metrics_url).port
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(80)]
        idle[-1].sendall(b"\x00\xff junk\r\n\r\n")
        assert get(server.metrics_url, "/ready")[0] == 200
        assert idle[0].recv(1) == b""
        until(lambda: sum("process_request" in each.name for each in threading.enumerate()) <= 8)
    assert capfd.readouterr() == ("", "")


def test_a_probe_waits_while_there_is_no_descriptor():
    with ServerProcess(fresh_url("shm"), f"--metrics={ANY_PORT}") as server:
        url = urlsplit(server.stdout.readline().split()[-1])
        before = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, before[1]))
        with socket.create_connection((url.hostname, url.port), PATIENCE) as probe:
            probe.sendall(b"GET /ready HTTP/1.0\r\n\r\n")
            assert select.select([probe], [], [], 0.3)[0] == []
            resource.prlimit(server.pid, resource.RLIMIT_NOFILE, before)
            assert b" 200 " in probe.recv(100)
