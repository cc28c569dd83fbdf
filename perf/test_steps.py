"""Every workload, on stepwire and on its peers in turn."""

import json
import os
import secrets
import subprocess
import sys

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from perf import harness
from perf.turns import TURNS
from stepwire.cli._workloads import WORKLOADS

_SHM = f"shm://bench-{os.getpid()}"
OURS = {
    "shm": [_SHM],
    "shm_in_place": [_SHM, "in_place"],
    "shm_2_shards": [_SHM, f"{_SHM}-2"],
    "tcp": ["tcp://127.0.0.1:0"],
}
# To add rdma://, give a URL to listen on, such as rdma://10.0.0.1:0.
if rdma_url := os.environ.get("STEPWIRE_BENCH_RDMA"):
    OURS["rdma"] = [rdma_url]
PEERS = ["gloo", "torch_rpc", "grpc_streams"]
# gloo has no server, so with one rank it would send nothing. No dense table could hold `stream`.
CASES = [
    (name, contender, turn)
    for name, workload in WORKLOADS.items()
    for turn in range(TURNS)
    for contender in (*OURS, *PEERS, "floor")
    if contender != "gloo" or workload.world > 1
    if contender in OURS or name != "stream"
]


class Replay:
    """The steps are timed in rank 0's own process. This clock shows them to pytest-benchmark."""

    now = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.now

    @classmethod
    def advance(cls, seconds: float) -> None:
        cls.now += seconds


def run(name: str, contender: str, report: harness.Report) -> list[float]:
    environment = harness.environment(is_peer=contender not in OURS)
    if contender in OURS:
        arguments = ["perf.contenders.ours", name, *OURS[contender]]
        if contender == "rdma":  # Its address is not loopback.
            environment["STEPWIRE_TOKEN"] = secrets.token_hex()
    else:
        arguments = [f"perf.contenders.{contender}", name]
    output = subprocess.check_output([sys.executable, "-m", *arguments], env=environment)
    *remarks, last = output.decode().splitlines()
    if contender in OURS and any(remarks):
        report(f"{name} {contender}: {remarks[-1]}")
    seconds: list[float] = json.loads(last)
    return seconds


@pytest.mark.timeout(600)
@pytest.mark.benchmark(timer=Replay.read)
@pytest.mark.parametrize(("name", "contender", "turn"), CASES)
def test_step(
    benchmark: BenchmarkFixture,
    results: harness.Results,
    report: harness.Report,
    name: str,
    contender: str,
    turn: int,
) -> None:
    seconds = run(name, contender, report)
    results.setdefault(name, {}).setdefault(contender, []).append(seconds)
    assert len(seconds) == WORKLOADS[name].steps
    benchmark.group, steps = name, iter(seconds)
    benchmark.pedantic(lambda: Replay.advance(next(steps)), rounds=len(seconds))
