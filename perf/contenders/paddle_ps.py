"""Runs paddle_job.py in a network namespace of its own. Argument: WORKLOAD."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from perf import harness, namespace
from stepwire.cli._workloads import LR, WARMUP, WORKLOADS, scatter

ENVIRONMENT = Path(__file__).parents[2] / ".venv" / "paddle"


def main(name: str) -> None:
    workload = WORKLOADS[name]
    ranks = range(workload.world)
    ids = np.array([workload.batches(rank) for rank in ranks])
    touched = np.unique(ids)
    positions = {"keys": ids, "checked": touched, "universe": np.arange(workload.universe)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for stem, each in positions.items():
            np.save(folder / stem, scatter(each).view(np.int64))
        np.save(folder / "grads", [workload.grads(rank) for rank in ranks])
        # Paddle applies each trainer's gradient whole, so the mean is in the learning rate.
        arguments = folder, LR / workload.world, WARMUP + workload.steps
        command = map(
            str, (ENVIRONMENT / "bin/python", "-m", "perf.contenders.paddle_job", *arguments)
        )
        subprocess.run(namespace.isolated(*command), stdout=sys.stderr, check=True)
        # Its rows start at 0, and SGD moves a row by as much wherever it starts.
        workload.check(workload.initial_table()[touched] + np.load(folder / "rows.npy"), touched)
        harness.report(np.load(folder / "seconds.npy")[WARMUP:].tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
