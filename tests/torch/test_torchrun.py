import subprocess
from pathlib import Path

import pytest

import stepwire as sw
from tests.support.sites import fresh_url
from tests.support.torchrun import TORCHRUN, environment


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_two_ranks_with_ddp_match_one_process_on_the_joint_batch(device):
    arguments = ["--nproc-per-node=2", "-m", "tests.torch.ddp_job", device]
    with sw.Server(fresh_url("shm")) as first, sw.Server(fresh_url("tcp")) as second:
        ended = subprocess.run(
            [*TORCHRUN, *arguments],
            env=environment(*first.urls, *second.urls),
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
    assert ended.returncode == 0, ended.stderr
    assert sorted(ended.stdout.splitlines()) == [f"rank {r} passed 11 scenarios" for r in (0, 1)]
