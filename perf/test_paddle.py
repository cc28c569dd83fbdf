"""`ctr` on stepwire over TCP and on Paddle's parameter server, each with only loopback."""

import platform
import sys

import pytest

from perf import harness, namespace, turns
from perf.contenders.paddle_ps import ENVIRONMENT


def why_unavailable() -> str | None:
    if not (ENVIRONMENT / "installed").exists():
        return (
            f"`make bench` has not installed ci/paddle-ps.txt in {ENVIRONMENT}; it may have no "
            f"wheel for Python {platform.python_version()} on {platform.machine()}"
        )
    if why := namespace.why_unavailable():
        return f"a network namespace needs iproute2, and root or user namespaces: {why}"
    return None


@pytest.mark.timeout(600)
def test_paddle(report: harness.Report) -> None:
    if why := why_unavailable():
        report(f"Paddle is NOT MEASURED: {why}")
        pytest.skip(why)
    ours, peer = turns.alternate(
        namespace.isolated(
            sys.executable, "-m", "perf.contenders.ours", "ctr", "tcp://127.0.0.1:0"
        ),
        [sys.executable, "-m", "perf.contenders.paddle_ps", "ctr"],
    )
    report(f"ctr: {turns.compare('Paddle', ours, peer)}")
