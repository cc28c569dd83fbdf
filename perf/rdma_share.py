"""The share of ib_write_bw that large commits and pulls reach, between two devices of one machine.

    python -m perf.rdma_share 192.0.2.1 rxe0 rxe1

A commit is timed from the call until its step has been applied. They are measured in turns.
"""

import argparse
import os
import re
import secrets
import statistics
import subprocess
import sys
import time

import stepwire as sw
from perf import harness
from stepwire._machine._facts import RDMA_CONNECTION_BYTES, survey_rdma
from stepwire.cli._workloads import WORKLOADS, scatter

_WRITE_BYTES = (64 << 10, 1 << 20)  # The faster of these counts.


def write_rate(options: argparse.Namespace, write_bytes: int, total_bytes: int) -> float:
    """ib_write_bw's bytes a second, on each device's first port and last routable GID."""
    common = ["ib_write_bw", "-F", "--output=bandwidth", f"--port={harness.free_port()}"]
    common += [f"--size={write_bytes}", f"--iters={max(total_bytes // write_bytes, 5)}"]

    def on(device: str) -> list[str]:
        port = next(each for each in survey_rdma()[0] if each.description.split()[0] == device)
        routable = re.findall(
            r"(\d+) is (?:\S+ \(InfiniBand|(?!fe80)\S+ \(RoCE v2)", port.description
        )
        return [*common, f"--ib-dev={device}", f"-x{routable[-1]}"]

    with subprocess.Popen(on(options.server_device), stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(20):  # Until the server listens.
                time.sleep(0.5)
                command = [*on(options.client_device), options.host]
                client = subprocess.run(command, capture_output=True, text=True)
                if client.returncode == 0:
                    return float(client.stdout.split()[-1]) * 2**20
        finally:
            server.kill()
    sys.exit(f"ib_write_bw failed: {client.stdout}{client.stderr}")


def measure(options: argparse.Namespace, client: sw.Client) -> None:
    workload = WORKLOADS["wide"]
    keys, grads = scatter(workload.indices(0, 0)), client.empty((workload.rows, workload.dim))
    grads[:] = workload.grads(0)
    total_bytes = options.steps * (keys.nbytes + grads.nbytes)
    table = client.table("share", workload.dim, optimizer=sw.SGD(0.01), initializer=sw.Zeros())
    rows = client.empty(grads.shape)
    sent, applied, pulled = [], [], []
    with table.session() as session:
        session.commit(keys, grads)  # Creates the rows, and the server's buffers.
        table.pull(keys, rows)
        for _ in range(options.rounds):
            rate = max(write_rate(options, size, total_bytes) for size in _WRITE_BYTES)
            sending, start = 0.0, time.perf_counter()
            for _ in range(options.steps):
                began = time.perf_counter()
                pending = session.submit(keys, grads)
                sending += time.perf_counter() - began
                pending.wait()
            applied.append(total_bytes / (time.perf_counter() - start) / rate)
            sent.append(total_bytes / sending / rate)
            start = time.perf_counter()
            for _ in range(options.steps):
                table.pull(keys, rows)
            pulled.append(total_bytes / (time.perf_counter() - start) / rate)
    size = f"{total_bytes // options.steps:,} bytes"
    for name, shares in (
        (f"commits of {size}, until applied", applied),
        (f"commits of {size}, until sent", sent),
        (f"pulls of {size}", pulled),
    ):
        print(
            f"{name}: {statistics.median(shares):.0%} of ib_write_bw "
            f"({min(shares):.0%} to {max(shares):.0%} in {options.rounds} rounds)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("host", help="the address to listen on")
    parser.add_argument("server_device")
    parser.add_argument("client_device")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="a round; on hardware, try 1000")
    parser.add_argument("--ring-bytes", type=int, default=RDMA_CONNECTION_BYTES // 2)
    options = parser.parse_args()

    os.environ["STEPWIRE_TOKEN"] = secrets.token_hex()
    host = f"[{options.host}]" if ":" in options.host else options.host
    ring = f"ring_bytes={options.ring_bytes}"
    listen = f"rdma://{host}:0?device={options.server_device}&{ring}"
    with harness.serving(listen) as (_, url):
        address = url.partition("?")[0]
        with sw.connect(f"{address}?device={options.client_device}&{ring}") as client:
            measure(options, client)


if __name__ == "__main__":
    main()
