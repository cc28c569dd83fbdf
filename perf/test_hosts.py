"""`ctr` between two hosts, beside gloo on the same two."""

import json
import subprocess
import sys

import numpy as np
import pytest

from perf import harness
from perf.contenders.two_hosts import CONTENDERS
from perf.turns import TURNS


def run(contender: str, mbits: int) -> tuple[float, int]:
    """The median step without its compute, and the bytes that the busier host sends in a step."""
    environment = harness.environment(is_peer=contender == "gloo")
    command = [sys.executable, "-m", "perf.contenders.two_hosts", contender, str(mbits)]
    *counts, last = subprocess.check_output(command, env=environment, text=True).splitlines()
    return float(np.median(json.loads(last))), max(map(int, counts))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("mbits", [1_000, 10_000])
def test_two_hosts(report: harness.Report, mbits: int) -> None:
    names = [name for name in CONTENDERS if mbits == 1_000 or "computing" not in name]
    turns = [[run(name, mbits) for name in names] for _ in range(TURNS)]
    medians = dict(zip(names, np.median(turns, axis=0), strict=True))
    for name, (seconds, sent) in medians.items():
        line = f"{mbits / 1000:g} Gbit/s, {name}: {seconds * 1e3:.2f} ms, {sent / 1e6:.2f} MB sent"
        if "computing" not in name:
            line += f", {medians['gloo'][0] / seconds:.2f} x gloo"
        elif "ahead" in name:
            line += f", {seconds / medians['computing'][0]:.2f} of the waiting without ahead=1"
        report(line)
