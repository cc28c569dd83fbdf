import os
import subprocess
import sys
from pathlib import Path

import pytest

import stepwire as sw
from tests.support.sites import fresh_url

# torchrun's own store would listen on every interface. It shares one that it finds on its port.
TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = TCPStore(
    host, port, 1, True, multi_tenant=True, master_listen_fd=listener.detach(), use_libuv=False
)  # On torch 2.6, libuv cannot take over a listener.
run.main([f"--master-addr={host}", f"--local-addr={host}", f"--master-port={port}", *sys.argv[1:]])
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_two_ranks_with_ddp_match_one_process_on_the_joint_batch(device):
    arguments = ["--nproc-per-node=2", "-m", "tests.torch.ddp_job", device]
    with sw.Server(fresh_url("shm")) as first, sw.Server(fresh_url("tcp")) as second:
        servers = {"STEPWIRE_SERVERS": ",".join(first.urls + second.urls)}
        ended = subprocess.run(
            [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, *arguments],
            env=os.environ | servers | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
    assert ended.returncode == 0, ended.stderr
    assert sorted(ended.stdout.splitlines()) == [f"rank {r} passed 10 scenarios" for r in (0, 1)]
