"""`ctr` on two hosts, each with a rank and a shard. Arguments: CONTENDER MBITS.

The hosts are network namespaces, joined by a veth pair that tbf holds to so many Mbit/s each way.
"""

import contextlib
import ctypes
import dataclasses
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from perf import harness
from perf.contenders import gloo
from stepwire.cli._bench import measure
from stepwire.cli._workloads import WARMUP, WORKLOADS, Workload

COMPUTE_SECONDS = 0.02
CONTENDERS: dict[str, dict[str, Any]] = {
    "gloo": {},
    "float32": {},
    "bfloat16": {"wire": "bfloat16"},
    "computing": {"compute_seconds": COMPUTE_SECONDS},
    "computing_ahead": {"compute_seconds": COMPUTE_SECONDS, "ahead": True},
}
_CLONE_NEWNET = 0x40000000


@dataclasses.dataclass(frozen=True)
class OnHosts(Workload):
    hosts: tuple[str, ...] = ()

    def enter(self, rank: int) -> None:
        with open(f"/run/netns/{self.hosts[rank]}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter a network namespace")

    def timed(self, step: Callable[[int], object]) -> list[float]:
        before, seconds = _sent_bytes(), super().timed(step)
        sent = (_sent_bytes() - before) // (WARMUP + self.steps)
        os.write(sys.stdout.fileno(), b"%d\n" % sent)  # One write keeps the ranks' lines apart.
        return [each - self.compute_seconds for each in seconds]


def _sent_bytes() -> int:
    return int(Path("/proc/thread-self/net/dev").read_text().partition("eth0:")[2].split()[8])


@contextlib.contextmanager
def _hosts(mbits: int) -> Iterator[tuple[str, ...]]:
    def run(words: str) -> None:
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        subprocess.run(words.split(), check=True, env={"PATH": path})

    names = tuple(f"stepwire-{secrets.token_hex(4)}" for _ in range(2))
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
        for number, name in enumerate(names, 1):
            run(f"ip -n {name} address add 192.0.2.{number}/24 dev eth0")
            run(f"ip -n {name} link set eth0 up")
            run(f"ip -n {name} link set lo up")
            # The bucket is what a sender saves up in a pause. It holds two of the largest packets.
            run(f"tc -n {name} qdisc add dev eth0 root tbf rate {mbits}mbit burst 136kb limit 8mb")
        yield names


def main(contender: str, mbits: str) -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "eth0", "STEPWIRE_TOKEN": secrets.token_hex()}
    with _hosts(int(mbits)) as hosts, contextlib.ExitStack() as stack:
        ctr = OnHosts(**vars(WORKLOADS["ctr"]), hosts=hosts)
        workload = dataclasses.replace(ctr, steps=128, **CONTENDERS[contender])
        if contender == "gloo":
            gloo.main(workload)
            return
        urls = []
        for rank in range(2):
            workload.enter(rank)
            urls.append(stack.enter_context(harness.serving(f"tcp://192.0.2.{rank + 1}:0"))[1])
        harness.report(measure(workload, urls, timeout=120).seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
