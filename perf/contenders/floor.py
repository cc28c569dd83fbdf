"""Runs floor.cpp. Argument: WORKLOAD."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from perf import harness
from stepwire.cli._workloads import BATCHES, LR, WARMUP, WORKLOADS


def main(name: str) -> None:
    workload = WORKLOADS[name]
    ranks = range(workload.world)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        program = harness.compile_native(folder, Path(__file__).with_suffix(".cpp"))
        workload.initial_table().tofile(folder / "table")
        np.stack([workload.batches(rank) for rank in ranks], axis=1).tofile(folder / "ids")
        np.stack([workload.grads(rank) for rank in ranks]).tofile(folder / "grads")
        shape = workload.dim, workload.world, workload.rows, BATCHES, WARMUP + workload.steps
        arguments = "trips" if name == "tiny" else "rows", *shape, int(workload.commits), LR
        output = subprocess.check_output([program, *map(str, arguments)], cwd=folder)
        workload.check(np.fromfile(folder / "table", np.float32).reshape(-1, workload.dim))
    harness.report([float(seconds) for seconds in output.split()[WARMUP:]])


if __name__ == "__main__":
    main(*sys.argv[1:])
