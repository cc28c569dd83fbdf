"""What the log adds to a step, with and without its sync. Its compactions show in the mean."""

import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from perf.harness import ENVIRONMENT, Report, serving
from stepwire.cli._bench import measure
from stepwire.cli._workloads import WORKLOADS, Workload
from stepwire.log._records import records
from stepwire.log._writer import Kind


def logged_bytes(workload: Workload, home: Path) -> int:
    """The median size of a step's record, from a server that never compacts."""
    with tempfile.TemporaryDirectory(dir=home) as folder:
        flags = f"--data-dir={folder}", "--no-fsync", f"--limit=log_bytes={1 << 40}"
        with serving(f"shm://log-{os.getpid()}", *flags) as (_, url):
            measure(workload, [url], timeout=120)
        [log] = Path(folder).glob("log-*")
        return statistics.median_low(
            record.end - record.start for record in records(log) if record.kind == Kind.STEP
        )


def write_and_sync(home: Path, size: int, count: int) -> list[float]:
    """The seconds that each append to a file takes, with its sync."""
    data, seconds = os.urandom(size), []
    with tempfile.TemporaryFile(buffering=0, dir=home) as file:
        for _ in range(count):
            began = time.perf_counter()
            assert file.write(data) == size
            os.fdatasync(file)
            seconds.append(time.perf_counter() - began)
    return seconds


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["ctr", "tiny"])
def test_log(name: str, tmp_path: Path, report: Report, monkeypatch: pytest.MonkeyPatch) -> None:
    for variable, value in ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    workload = WORKLOADS[name]
    size = logged_bytes(workload, tmp_path)
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=tmp_path)))
        flags = {
            "plain": [],
            "no-fsync": [f"--data-dir={home / 'no-fsync'}", "--no-fsync"],
            "fsync": [f"--data-dir={home / 'fsync'}"],
        }
        urls = {
            kind: stack.enter_context(serving(f"shm://log-{os.getpid()}-{kind}", *each))[1]
            for kind, each in flags.items()
        }
        times: dict[str, list[list[float]]] = {kind: [] for kind in [*urls, "bare"]}
        for _ in range(4):  # In turn, so that a drifting machine slows all alike.
            for kind, url in urls.items():
                times[kind].append(measure(workload, [url], timeout=120).seconds)
                os.sync()  # The next turn must not pay for this one's bytes.
            times["bare"].append(write_and_sync(home, size, workload.steps))
        assert name == "tiny" or list(home.glob("*/state-*")), "no compaction was part of the run"
    ms = {kind: np.median(each) * 1e3 for kind, each in times.items()}
    rounds = {kind: np.median(each, axis=1) for kind, each in times.items()}
    for kind in ("no-fsync", "fsync"):
        added = rounds[kind] / rounds["plain"] - 1
        report(
            f"{name} with the log, {kind}: {ms[kind]:.3f} ms against {ms['plain']:.3f}, "
            f"{ms[kind] / ms['plain'] - 1:+.0%} (rounds {added.min():+.0%} to {added.max():+.0%}); "
            f"the mean {np.mean(times[kind]) / np.mean(times['plain']) - 1:+.0%}; the longest step "
            f"{np.max(times[kind]):.2f} s"
        )
    cost, ratios = ms["fsync"] - ms["plain"], (rounds["fsync"] - rounds["plain"]) / rounds["bare"]
    report(
        f"{name}: the synced log costs {cost:.3f} ms, and a bare write and sync of its {size:,} "
        f"bytes {ms['bare']:.3f}: {cost / ms['bare']:.2f} times (rounds {ratios.min():.2f} to "
        f"{ratios.max():.2f})"
    )
