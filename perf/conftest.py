"""Prints each contender's step time, and its speed as a multiple of the fastest peer's."""

import numpy as np
import pytest

from perf import chart
from perf.harness import Report
from perf.test_steps import PEERS

Results = dict[str, dict[str, list[float]]]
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


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    terminalreporter.section("one step")
    write = terminalreporter.write_line
    write(f"{'':20}{'median us':>12}{'p99 us':>12}{'mean us':>12}{'x fastest peer':>16}")
    ratios: dict[str, dict[str, float]] = {}
    for name, contenders in config.stash.get(_RESULTS, {}).items():
        peers = [np.median(seconds) for peer, seconds in contenders.items() if peer in PEERS]
        for contender, seconds in contenders.items():
            median, p99 = np.percentile(seconds, [50, 99])
            ratio = "no peer was run"
            if peers:
                ratios.setdefault(name, {})[contender] = min(peers) / median
                ratio = f"{min(peers) / median:.2f}"
            times = f"{median * 1e6:12,.1f}{p99 * 1e6:12,.1f}{np.mean(seconds) * 1e6:12,.1f}"
            write(f"{name:7}{contender:13}{times}{ratio:>16}")
    if ratios:
        path = config.rootpath / "build" / "steps.svg"
        path.parent.mkdir(exist_ok=True)
        chart.draw(ratios, path)
        write(f"the chart is in {path}")
