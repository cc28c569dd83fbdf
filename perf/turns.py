"""Runs stepwire and one peer in turn, and compares their steps."""

import json
import subprocess
from typing import Any

import numpy as np

from perf import harness

# A shared host changes speed from one minute to the next, so the contenders take several turns.
TURNS = 3


def alternate(ours: list[str], peer: list[str]) -> tuple[list[Any], list[Any]]:
    """Gives the JSON that each command printed last, turn by turn."""
    turns = [(_run(ours, is_peer=False), _run(peer, is_peer=True)) for _ in range(TURNS)]
    return [first for first, _ in turns], [second for _, second in turns]


def _run(command: list[str], *, is_peer: bool) -> Any:
    output = subprocess.check_output(command, env=harness.environment(is_peer=is_peer))
    return json.loads(output.splitlines()[-1])


def compare(name: str, ours: list[list[float]], peer: list[list[float]]) -> str:
    """The means are there because a median hides the work that a peer does every few steps."""
    medians, means = np.median([ours, peer], axis=2), np.mean([ours, peer], axis=2)
    (our_median, peer_median), (our_mean, peer_mean) = np.median([medians, means], axis=2) * 1e3
    each = " ".join(f"{ratio:.2f}" for ratio in medians[1] / medians[0])
    return (
        f"TCP {our_median:.1f} ms, {name} {peer_median:.1f} ms: {peer_median / our_median:.2f} x "
        f"(turn by turn {each}; by the means {peer_mean / our_mean:.2f})"
    )
