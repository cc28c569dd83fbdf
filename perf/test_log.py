"""What the log adds to a `ctr` step. The compactions that it brings show in the mean."""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from perf.harness import ENVIRONMENT, Report, serving
from stepwire.cli._bench import measure
from stepwire.cli._workloads import WORKLOADS


@pytest.mark.timeout(900)
def test_log(tmp_path: Path, report: Report, monkeypatch: pytest.MonkeyPatch) -> None:
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    times: dict[bool, list[list[float]]] = {False: [], True: []}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=tmp_path))
        urls = {
            logged: stack.enter_context(serving(f"shm://log-{os.getpid()}-{logged}", *flags))[1]
            for logged, flags in {False: [], True: [f"--data-dir={folder}"]}.items()
        }
        for logged in [False, True] * 4:  # In turn, so that a drifting machine slows both alike.
            times[logged].append(measure(WORKLOADS["ctr"], [urls[logged]], timeout=120).seconds)
        assert list(Path(folder).glob("state-*")), "no compaction was part of the run"
    plain, logged_ms = np.median(times[False]) * 1e3, np.median(times[True]) * 1e3
    rounds = np.median(times[True], axis=1) / np.median(times[False], axis=1) - 1
    report(
        f"ctr with the log: {logged_ms:.2f} ms against {plain:.2f}, {logged_ms / plain - 1:+.0%} "
        f"(rounds {rounds.min():+.0%} to {rounds.max():+.0%}); the mean "
        f"{np.mean(times[True]) / np.mean(times[False]) - 1:+.0%}; the longest step "
        f"{np.max(times[True]):.2f} s"
    )
