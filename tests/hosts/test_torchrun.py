"""The manual's program for torchrun."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from tests.hosts.network import hosts

MANUAL = Path(__file__).parents[2] / "docs/guides/deployment.md"
BEFORE = """
import os, secrets
import numpy as np
import torch.distributed as dist
import stepwire as sw

batches = [([step], step) for step in range(10)]

def gradients(rows, step):
    if (step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (5, "1", "0"):
        os._exit(1)
    return np.ones_like(rows)
"""
AFTER = """
    if dist.get_rank() == 0:
        print(os.environ["TORCHELASTIC_RESTART_COUNT"], table.digest())
"""


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_a_restart_trains_each_batch_once(tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(BEFORE + program + AFTER)
    with hosts(1) as (host,):
        host.ip("link set lo up")
        url = "tcp://127.0.0.1:7070"
        host.start(sys.executable, "-m", "stepwire", "serve", "--listen", url)
        flags = "--nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d --local-addr 127.0.0.1"
        torchrun = host.start(
            *(sys.executable, "-m", "torch.distributed.run", *flags.split()),
            *("--rdzv-endpoint", "127.0.0.1:29400", tmp_path / "train.py"),
            STEPWIRE_SERVERS=url,
            GLOO_SOCKET_IFNAME="lo",
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        )
        printed = torchrun.communicate()[0]
    with sw.connect("local://") as client:
        table = client.table("items", dim=16, optimizer=sw.Adagrad(lr=0.05))
        with table.session() as session:
            for step in range(10):
                session.commit([step], np.ones((1, 16)))
        assert (torchrun.returncode, printed.split()[-2:]) == (0, ["1", table.digest()])
