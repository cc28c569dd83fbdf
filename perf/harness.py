"""What every contender shares: its processes, and how it reports."""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Report = Callable[[str], None]
# Steps' seconds, by workload, contender and turn.
Results = dict[str, dict[str, list[list[float]]]]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}
# Large buffers are reused, not mapped anew for each step. stepwire runs without this help.
_PEER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def environment(*, is_peer: bool = False) -> dict[str, str]:
    return os.environ | ENVIRONMENT | (_PEER_ENVIRONMENT if is_peer else {})


def report(seconds: list[float]) -> None:
    print(json.dumps(seconds), flush=True)


@contextlib.contextmanager
def serving(listen: str, *flags: str, program: str = "stepwire") -> Iterator[tuple[int, str]]:
    """Runs `stepwire serve` with default settings but for `flags`. Gives its pid and URL."""
    command = [sys.executable, "-m", program, "serve", "--listen", listen, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.pid, server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def resident_bytes(pid: int, field: str = "VmRSS") -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def compile_native(folder: Path, source: Path) -> Path:
    """Builds a program with the flags that the product's own C++ gets, and links libstepwire."""
    flags = "-std=c++20 -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -pthread"
    program, csrc = folder / source.stem, Path(__file__).parents[1] / "csrc"
    config = [sys.executable, "-m", "stepwire", "config", "--cflags", "--libs"]
    command = [
        "c++",
        *flags.split(),
        "-fno-tree-loop-distribute-patterns",
        f"-I{csrc}",
        str(source),
    ]
    command += shlex.split(subprocess.check_output(config, text=True))
    subprocess.run([*command, "-o", program], check=True)
    return program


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
