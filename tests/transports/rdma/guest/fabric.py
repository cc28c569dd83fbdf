"""The guest's two devices, and what its kernel says of them."""

import ctypes
import json
import os
import re
import resource
import subprocess
from pathlib import Path

from tests.support.sites import Site

LISTEN = "rdma://192.0.2.1:0"
CONNECTION_BYTES = 512 << 10  # As docs/reference/rdma.md promises.


def from_rxe1(url):
    return f"{url}{'&' if '?' in url else '?'}device=rxe1"


class Fabric(Site):
    """A server on rxe0, whose clients are on rxe1."""

    def __init__(self):
        super().__init__(LISTEN)

    @property
    def url(self):
        return from_rxe1(self.server.url)


def run(command):
    environment = os.environ | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    return subprocess.check_output(command.split(), env=environment, text=True)


def bytes_from_rxe1():
    return int(Path("/sys/class/net/roce1/statistics/tx_bytes").read_text())


def pinned_bytes(pid="self"):
    return int(re.search(r"VmPin:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def verbs_objects():
    """How many of each kind the devices have, in all processes."""
    devices = json.loads(run("rdma -j resource show"))
    return [device[kind] for device in devices for kind in ("ctx", "pd", "cq", "qp", "mr")]


def limit_memlock(limit):
    """As `ulimit -l` for an ordinary user. Root is exempt until it gives up CAP_IPC_LOCK."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, resource.RLIM_INFINITY))
    libc, version_3, ipc_lock = ctypes.CDLL(None), 0x20080522, 14
    header, sets = (ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << ipc_lock)
    assert libc.capset(header, sets) == 0
