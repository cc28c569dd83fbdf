"""Prints each contender's step time, and its speed as a multiple of the fastest peer's."""

import os
import re
import subprocess

import numpy as np
import pytest

from perf import chart
from perf.harness import Report, Results
from perf.test_steps import PEERS

_RESULTS = pytest.StashKey[Results]()


@pytest.fixture
def results(request: pytest.FixtureRequest) -> Results:
    return request.config.stash.setdefault(_RESULTS, {})


@pytest.fixture
def report(capsys: pytest.CaptureFixture[str]) -> Report:
    def write(line: str) -> None:
        with capsys.disabled():
            print(f"\n{line}", end=" ")

    return write


def processor() -> str:
    described = subprocess.check_output(["lscpu"], text=True, env=os.environ | {"LC_ALL": "C"})
    facts = dict(re.findall(r"(?m)^(.+?): +(.*)$", described))
    return f"{facts['Model name']} (family {facts.get('CPU family')}, model {facts['Model']})"


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    terminalreporter.section(f"one step, on {processor()}")
    write = terminalreporter.write_line
    write(f"{'':20}{'median us':>12}{'p99 us':>12}{'x fastest peer':>16}  turn by turn")
    ratios: dict[str, dict[str, float]] = {}
    for name, contenders in config.stash.get(_RESULTS, {}).items():
        figures = {
            contender: np.percentile(turns, [50, 99], axis=1)
            for contender, turns in contenders.items()
        }
        peers = [medians for peer, (medians, _) in figures.items() if peer in PEERS]
        fastest = min(peers, key=np.median, default=None)
        for contender, (medians, p99s) in figures.items():
            line = f"{name:7}{contender:13}"
            line += f"{np.median(medians) * 1e6:12,.1f}{np.median(p99s) * 1e6:12,.1f}"
            if fastest is not None:
                ratio = np.median(fastest) / np.median(medians)
                ratios.setdefault(name, {})[contender] = ratio
                turns = [f"{peer / ours:.2f}" for peer, ours in zip(fastest, medians, strict=False)]
                line += f"{ratio:16.2f}  {' '.join(turns)}"
            write(line)
    if ratios:
        path = config.rootpath / "build" / "steps.svg"
        path.parent.mkdir(exist_ok=True)
        chart.draw(ratios, path)
        write(f"the chart is in {path}")
