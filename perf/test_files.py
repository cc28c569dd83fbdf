"""Saving and loading a large table, against copying its files.

STEPWIRE_BENCH_TABLE_MIB sets the table's size. The files go under pytest's --basetemp.
"""

import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from perf.harness import Report, resident_bytes, serving
from stepwire.cli._workloads import scatter

TABLE_BYTES = int(os.environ.get("STEPWIRE_BENCH_TABLE_MIB", "2200")) << 20
ROUNDS, STEP_ROWS = 3, 50_000
EXTRA_BYTES_MAX = 256 << 20


@pytest.fixture
def home(tmp_path: Path) -> Iterator[Path]:
    yield tmp_path
    shutil.rmtree(tmp_path)


def fill(table: sw.Table) -> None:
    grads = np.random.default_rng(0).standard_normal((STEP_ROWS, table.dim), np.float32)
    with table.session() as session:
        for start in range(0, TABLE_BYTES // (8 + 8 * table.dim), STEP_ROWS):
            session.commit(scatter(np.arange(start, start + STEP_ROWS)), grads)


def measure(server: int, work: Callable[[], object]) -> tuple[float, int]:
    """The seconds, and how far the peaks of client and server, added up, pass their start."""
    pids = os.getpid(), server
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    client_before, server_before = map(resident_bytes, pids)
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return seconds, sum(
        resident_bytes(pid, "VmHWM") for pid in pids
    ) - client_before - server_before


def copy(source: Path, target: Path) -> tuple[float, float]:
    """The seconds until the copy is in the page cache, and until it is on the disk."""
    start = time.perf_counter()
    shutil.copytree(source, target)
    cached = time.perf_counter() - start
    os.sync()
    synced = time.perf_counter() - start
    shutil.rmtree(target)
    os.sync()
    return cached, synced


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("dim", [16, 128])
def test_save_and_load(home: Path, report: Report, dim: int) -> None:
    """A save is synced, so it is set against a synced copy; a load against one that is not."""
    speeds: dict[str, list[float]] = {"save": [], "load": []}
    extras: dict[str, list[int]] = {"save": [], "load": []}
    seconds: dict[str, list[float]] = {"save": [], "load": []}

    def note(what: str, taken: float, copy_taken: float, extra: int) -> None:
        speeds[what].append(copy_taken / taken)
        seconds[what].append(taken)
        extras[what].append(extra)

    with serving("shm://files-bench") as (pid, url), sw.connect(url, 600) as client:
        table = client.table("items", dim, optimizer=sw.Adagrad(0.1))
        fill(table)
        digest, table_bytes = table.digest(), client.stats()[0]["tables"][0]["bytes"]
        for _ in range(ROUNDS):
            shutil.rmtree(home / "saved", ignore_errors=True)
            os.sync()
            taken, extra = measure(pid, lambda: client.save(home / "saved"))
            note("save", taken, copy(home / "saved", home / "copy")[1], extra)
    for _ in range(ROUNDS):
        with serving("shm://files-bench") as (pid, url), sw.connect(url, 600) as client:
            taken, extra = measure(pid, lambda: client.load(home / "saved"))
            note("load", taken, copy(home / "saved", home / "copy")[0], extra - table_bytes)
            assert client.table("items").digest() == digest

    size = sum(path.stat().st_size for path in (home / "saved").rglob("*.safetensors"))
    for what in speeds:
        report(
            f"{what}, dim {dim}, {size / 2**30:.2f} GiB: "
            f"{size / 2**20 / statistics.median(seconds[what]):,.0f} MiB/s, "
            f"{statistics.median(speeds[what]):.2f} x the speed of a copy, "
            f"{max(extras[what]) >> 20} MiB of extra memory"
        )
    assert max(map(max, extras.values())) < EXTRA_BYTES_MAX
