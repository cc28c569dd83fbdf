"""The table's updates on one thread, beside FBGEMM's CPU table, which has no hashing to do."""

import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from perf import harness
from stepwire.cli._workloads import BATCHES, LR, WARMUP, WORKLOADS, Rows, Workload, scatter

STEPS, EPS = WARMUP + 96, 1e-8
Run = tuple[list[float], Rows]


@pytest.fixture(scope="module")
def program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    source = Path(__file__).with_name("table_alone.cpp")
    return harness.compile_native(tmp_path_factory.mktemp("build"), source)


def run_ours(program: Path, workload: Workload, optimizer: str) -> Run:
    folder = program.parent
    workload.initial_table().tofile(folder / "table")
    scatter(np.arange(workload.universe)).tofile(folder / "keys")
    scatter(np.array(workload.batches(0))).tofile(folder / "batches")
    workload.grads(0).tofile(folder / "grads")
    arguments = optimizer, workload.dim, workload.rows, STEPS, LR, EPS
    output = subprocess.check_output([program, *map(str, arguments)], cwd=folder)
    rows = np.fromfile(folder / "table", np.float32).reshape(-1, workload.dim)
    (folder / "table").unlink()
    return [float(seconds) for seconds in output.split()], rows


def run_fbgemm(workload: Workload, optimizer: str) -> Run:
    """Only the backward pass is timed, which is where it updates."""
    torch.set_num_threads(1)
    table = SplitTableBatchedEmbeddingBagsCodegen(
        [(workload.universe, workload.dim, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_SGD if optimizer == "sgd" else EmbOptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
        stochastic_rounding=False,
    )
    (weights,) = table.split_embedding_weights()
    weights.copy_(torch.from_numpy(workload.initial_table()))
    batches = [torch.from_numpy(batch) for batch in workload.batches(0)]
    offsets, grads = torch.arange(workload.rows + 1), torch.from_numpy(workload.grads(0))
    times = []
    for step in range(STEPS):
        rows = table(batches[step % BATCHES], offsets)
        start = time.perf_counter()
        rows.backward(grads)
        times.append(time.perf_counter() - start)
    return times, weights.numpy()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
@pytest.mark.parametrize("name", ["ctr", "wide"])
def test_update(program: Path, report: harness.Report, name: str, optimizer: str) -> None:
    workload = WORKLOADS[name]
    our_times, our_rows = run_ours(program, workload, optimizer)
    their_times, their_rows = run_fbgemm(workload, optimizer)
    assert np.allclose(our_rows, their_rows, rtol=1e-3, atol=1e-3)
    ours, theirs = (np.median(t[WARMUP:]) / workload.rows * 1e9 for t in (our_times, their_times))
    report(
        f"{name} {optimizer}, one thread: {ours:.0f} ns a key, FBGEMM {theirs:.0f}, "
        f"{theirs / ours:.1f} x as fast"
    )
