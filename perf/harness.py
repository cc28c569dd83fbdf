"""What every contender shares: batches, timing, the check of the result, and its processes."""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perf.workloads import WORKLOADS, Workload

BATCHES, WARMUP, LR = 32, 32, 0.01
STEPS = {"ctr": 320, "wide": 128, "tiny": 1600, "fetch": 1600}
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}
# Large buffers are reused, not mapped anew for each step. stepwire runs without this help.
PEER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

Rows = NDArray[np.float32]


def initial_table(workload: Workload) -> Rows:
    """Allocated by numpy, which asks for transparent huge pages."""
    return np.random.default_rng(99).random((workload.universe, workload.dim), dtype=np.float32)


def batches(workload: Workload, rank: int) -> list[NDArray[np.int64]]:
    return [workload.indices(rank, batch) for batch in range(BATCHES)]


def timed(step: Callable[[int], object], name: str) -> list[float]:
    """The seconds that each call of step(batch number) takes, after the warm-up."""
    times = []
    for count in range(WARMUP + STEPS[name]):
        start = time.perf_counter_ns()
        step(count % BATCHES)
        times.append(time.perf_counter_ns() - start)
    return [nanoseconds / 1e9 for nanoseconds in times[WARMUP:]]


def reference(name: str) -> Rows:
    """The table after the warm-up and the timed steps, summed in float64."""
    workload = WORKLOADS[name]
    table = initial_table(workload)
    if name == "fetch":
        return table
    uses = np.bincount(np.arange(WARMUP + STEPS[name]) % BATCHES)
    ids = np.array([batches(workload, rank) for rank in range(workload.world)])
    touched, slots = np.unique(ids, return_inverse=True)
    slots = slots.reshape(workload.world, -1)
    total = np.zeros((workload.dim, len(touched)))
    for rank in range(workload.world):
        for d, column in enumerate(workload.grads(rank).T.astype(np.float64, order="C")):
            total[d] += np.bincount(slots[rank], np.outer(uses, column).ravel(), len(touched))
    for i in range(0, len(touched), 4096):
        table[touched[i : i + 4096]] -= LR / workload.world * total[:, i : i + 4096].T
    return table


def assert_close(got: Rows, want: Rows) -> None:
    assert got.shape == want.shape
    for i in range(0, len(want), 1 << 16):
        a, b = got[i : i + (1 << 16)], want[i : i + (1 << 16)]
        limit = 2e-4 * (1 + np.abs(b).max(axis=1, keepdims=True))
        assert (np.abs(a - b) <= limit).all(), f"off by {np.abs(a - b).max()}"


def report(seconds: list[float]) -> None:
    print(json.dumps(seconds), flush=True)


@contextlib.contextmanager
def serving(listen: str) -> Iterator[tuple[int, str]]:
    """Runs `stepwire serve` with its default settings. Gives its process id and its URL."""
    command = [sys.executable, "-m", "stepwire", "serve", "--listen", listen]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.pid, server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launch(*jobs: tuple[Any, ...], limit_seconds: float = 240) -> None:
    """Runs each (function, *arguments) in its own process. Exits if one fails or overruns."""
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=function, args=arguments) for function, *arguments in jobs]
    for process in processes:
        process.start()
    deadline = time.monotonic() + limit_seconds
    while time.monotonic() < deadline and not any(process.exitcode for process in processes):
        if not (live := [process.sentinel for process in processes if process.is_alive()]):
            break
        multiprocessing.connection.wait(live, deadline - time.monotonic())
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    if any(code != 0 for code in codes):
        sys.exit(f"failed: exit codes {codes}")
