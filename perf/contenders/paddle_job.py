"""Paddle's server and trainers, in Paddle's own environment. Arguments: FOLDER LR STEPS.

paddle_ps.py writes the inputs in FOLDER, and reads the results there.
"""

import importlib
import multiprocessing
import os
import socket
import sys
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perf import harness

HOST, PORT = "127.0.0.1", 7000
# Each shard is a task for the server's threads. The default of 1,000 is slower on few cores.
SHARDS = 4 * len(os.sched_getaffinity(0))


def description(dim: int, lr: float) -> str:
    """A table on plain SGD, whose rows start at 0 and have all their columns from the start."""
    rule = f'name: "SparseNaiveSGDRule" naive {{ learning_rate: {lr} initial_range: 0 }}'
    table = f"""downpour_table_param {{
        table_id: 0 table_class: "MemorySparseTable" type: PS_SPARSE_TABLE shard_num: {SHARDS}
        accessor {{
            accessor_class: "SparseAccessor" fea_dim: {dim} embedx_dim: {dim - 1}
            embedx_threshold: 0 embed_sgd_param {{ {rule} }} embedx_sgd_param {{ {rule} }}
        }}
    }}"""
    service = """service_param {
        server_class: "BrpcPsServer" client_class: "BrpcPsClient" service_class: "BrpcPsService"
    }"""
    return f"""
        worker_param {{ downpour_worker_param {{ {table} }} }}
        server_param {{ downpour_server_param {{ {table} {service} }} }}
    """


def load() -> tuple[Any, list[str]]:
    """Gives Paddle's core and the list of servers."""
    # Each trainer also listens, on the host's own address, and nothing checks who calls.
    if len(Path("/proc/self/net/route").read_text().splitlines()) > 1:
        sys.exit("Paddle's parameter server runs only in a network namespace with no routes")
    core = importlib.import_module("paddle").base.core
    return core, [core.PSHost(HOST, PORT, 0).serialize_to_string()]


def serve(described: str, world: int) -> None:
    core, hosts = load()
    server = core.DistFleetWrapper()
    server.init_server(described, hosts, 0, world, [core.ProgramDesc()])
    server.run_server(HOST, PORT)
    os._exit(0)  # This saves freeing the rows one by one.


class Batch:
    """Paddle's two operators on some keys. They run with no executor, feed or fetch."""

    def __init__(self, core: Any, keys: NDArray[np.int64], grads: NDArray[np.float32]) -> None:
        self.core, self.scope, self.place = core, core.Scope(), core.CPUPlace()
        arrays = {"Ids": keys[:, None], "Grads": grads, "Rows": grads, "W": grads[:1]}
        for name, array in (arrays | {"One": np.ones((1, 1), np.float32)}).items():
            self.scope.var(name).get_tensor().set(array, self.place)
        # The keys are one sample, since a push multiplies the gradient by the number of samples.
        self.scope.var("Ids").get_tensor().set_lod([[0, len(keys)]])
        self.lookup = self.operator("distributed_lookup_table", "Rows", {"W": "W"})
        self.update = self.operator(
            "distributed_push_sparse",
            "Grads",
            {"Shows": "One", "Clicks": "One"},
            size=grads.shape[1],
            slots=[0],
        )

    def operator(self, kind: str, output: str, inputs: dict[str, str], **attributes: Any) -> Any:
        program = self.core.ProgramDesc()
        described = program.block(0).append_op()
        described.set_type(kind)
        for slot, name in {"Ids": "Ids", **inputs}.items():
            described.set_input(slot, [name])
        described.set_output("Outputs", [output])
        for name, value in attributes.items():
            described._set_attr(name, value)
        described.check_attrs()
        return self.core.Operator.create(described.serialize_to_string())

    def pull(self) -> None:
        self.lookup.run(self.scope, self.place)

    def push(self) -> None:
        self.update.run(self.scope, self.place)

    def rows(self) -> NDArray[np.float32]:
        return np.array(self.scope.var("Rows").get_tensor(), np.float32)


def await_server() -> None:
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, PORT)) == 0:
                return
        time.sleep(0.05)


def train(folder: Path, described: str, steps: int, rank: int, barrier: Barrier) -> None:
    core, hosts = load()
    await_server()
    client = core.DistFleetWrapper()
    client.init_worker(described, hosts, rank)
    grads = np.load(folder / "grads.npy")[rank]

    def with_zeros(keys: NDArray[np.int64]) -> Batch:
        return Batch(core, keys, np.zeros((len(keys), grads.shape[1]), np.float32))

    def settle() -> None:
        client.client_flush()
        barrier.wait()

    # A row is made by its first push, which drops most of that gradient.
    own = np.load(folder / "universe.npy")[rank :: barrier.parties]
    for keys in np.array_split(own, max(len(own) // len(grads), 1)):
        with_zeros(keys).push()
    settle()

    batches = [Batch(core, keys, grads) for keys in np.load(folder / "keys.npy")[rank]]
    barrier.wait()
    ends = [time.perf_counter()]
    for count in range(steps):
        batch = batches[count % len(batches)]
        batch.pull()
        batch.push()  # It only queues the gradient, and a thread sends those of 12 steps as one.
        ends.append(time.perf_counter())
    settle()
    if rank == 0:
        np.save(folder / "seconds.npy", np.diff(ends))
        checked = with_zeros(np.load(folder / "checked.npy"))
        checked.pull()
        np.save(folder / "rows.npy", checked.rows())
        client.stop_server()
    os._exit(0)  # Paddle's sending thread crashes in an ordinary exit.


def main(folder: str, lr: str, steps: str) -> None:
    world, _, dim = np.load(Path(folder, "grads.npy")).shape
    described = description(dim, float(lr))
    barrier = multiprocessing.get_context("spawn").Barrier(world, timeout=120)
    trainers = [(train, Path(folder), described, int(steps), n, barrier) for n in range(world)]
    harness.launch((serve, described, world), *trainers)


if __name__ == "__main__":
    main(*sys.argv[1:])
