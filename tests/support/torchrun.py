"""Runs torchrun on loopback."""

import os
import sys

# torchrun's own store would listen on every interface. It shares one that it finds on its port.
_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = TCPStore(
    host, port, 1, True, multi_tenant=True, master_listen_fd=listener.detach(), use_libuv=False
)  # On torch 2.6, libuv cannot take over a listener.
run.main([f"--master-addr={host}", f"--local-addr={host}", f"--master-port={port}", *sys.argv[1:]])
"""
TORCHRUN = [sys.executable, "-c", _ON_LOOPBACK]


def environment(*urls: str) -> dict[str, str]:
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return os.environ | quiet | {"STEPWIRE_SERVERS": ",".join(urls)}
