"""A whole step of two ranks, on stepwire over TCP and on TorchRec's sharding over gloo."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from perf import harness, turns
from perf.contenders.pooled import START, STEPS, WORLD, weights_path


@pytest.mark.timeout(600)
def test_torchrec(report: harness.Report) -> None:
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep these 700 MB.
        command = [sys.executable, "-m", "perf.contenders.pooled", folder]
        ours, peer = turns.alternate([*command, "ours"], [*command, "torchrec"])
        for bag in STEPS:
            for rank in range(WORLD):
                got, want = (
                    np.load(weights_path(Path(folder), contender, bag, rank))
                    for contender in ("ours", "torchrec")
                )
                assert (want < START).any()
                np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)
            seconds = ([turn[str(bag)] for turn in each] for each in (ours, peer))
            report(f"2 ranks, bags of {bag}: {turns.compare('TorchRec', *seconds)}")
