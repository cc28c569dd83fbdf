"""Messages between two processes, beside iceoryx2 from Python and beside UCX from C."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from perf import harness

# Each size has as many messages as take about a second.
COUNTS = {64: 100_000, 4 << 10: 50_000, 1 << 20: 1000, 16 << 20: 60}
TURNS = 3
Times = tuple[float, float]  # The seconds of a round trip, and of one message in a stream.


@pytest.fixture(scope="module")
def program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    source = Path(__file__).parent / "messages/in_c.cpp"
    return harness.compile_native(tmp_path_factory.mktemp("build"), source)


def run_program(*command: object) -> Times:
    output = subprocess.check_output(list(map(str, command)), env=harness.environment())
    round_trip, streamed = map(float, output.split()[-2:])
    return round_trip, streamed


def run_ucx(test: str, scheme: str, size: int) -> float:
    """The mean seconds for one message, which in a test of latency is half a round trip."""
    transports = (
        {"UCX_TLS": "sm"} if scheme == "shm" else {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    )
    environment, count = os.environ | transports, COUNTS[size]
    command = ["ucx_perftest", "-p", str(harness.free_port())]
    client = [*command, "127.0.0.1", "-t", test, "-s", str(size), "-f", "-v"]
    client += ["-n", str(count), "-w", str(count // 10 + 1)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(50):  # The client fails until the server listens.
                time.sleep(0.1)
                result = subprocess.run(client, env=environment, capture_output=True, text=True)
                if result.returncode == 0:
                    return float(result.stdout.splitlines()[-1].split(",")[3]) / 1e6
        finally:
            server.kill()
    pytest.fail(f"ucx_perftest failed: {result.stdout}{result.stderr}")


def compare(size: int, ours: Callable[[], Times], peer: Callable[[], Times], name: str) -> str:
    turns = [(*ours(), *peer()) for _ in range(TURNS)]
    trip, each, peers_trip, peers_each = map(statistics.median, zip(*turns, strict=True))
    return (
        f"{size:>10,} B: round trip {trip * 1e6:9,.2f} us, {peers_trip / trip:5.2f} x {name}; "
        f"throughput {size / each / 1e9:6.2f} GB/s, {peers_each / each:5.2f} x {name}"
    )


@pytest.mark.timeout(600)
@pytest.mark.parametrize("size", COUNTS)
@pytest.mark.parametrize("way", ["copying", "in_place"])
def test_messages_from_python(report: harness.Report, way: str, size: int) -> None:
    command = sys.executable, "-m", "perf.messages.in_python"
    ours, peer = (
        partial(run_program, *command, each, size, COUNTS[size]) for each in (way, "iceoryx2")
    )
    report(f"Python, shm, {way} {compare(size, ours, peer, 'iceoryx2')}")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("size", COUNTS)
@pytest.mark.parametrize(
    ("scheme", "way"), [("shm", "copying"), ("shm", "in_place"), ("tcp", "copying")]
)
def test_messages_from_c(
    report: harness.Report, program: Path, scheme: str, way: str, size: int
) -> None:
    assert shutil.which("ucx_perftest"), "install UCX's benchmark: apt install ucx-utils"
    url = f"shm://bench-{os.getpid()}" if scheme == "shm" else "tcp://127.0.0.1:0"
    if way == "in_place":
        url += f"?ring_bytes={max(4 * size, 1 << 20)}"

    def peer() -> Times:
        return 2 * run_ucx("tag_lat", scheme, size), run_ucx("tag_bw", scheme, size)

    ours = partial(run_program, program, url, size, COUNTS[size], way)
    report(f"C, {scheme}, {way} {compare(size, ours, peer, 'UCX')}")
