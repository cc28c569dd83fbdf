"""A parameter server on torch.distributed.rpc. Argument: WORKLOAD."""

import sys
import tempfile
import threading

import torch
from torch.distributed import rpc

from perf import harness
from perf.contenders.dense import DenseTable
from stepwire.cli._workloads import WORKLOADS

# The server's state. torch calls functions by name, so it has to be global.
table: DenseTable
world = 0
lock = threading.Lock()
submitted: list[tuple[torch.Tensor, torch.Tensor]] = []
applied: torch.futures.Future[None] = torch.futures.Future()


def pull(ids: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(table.pull(ids.numpy()))


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def commit(ids: torch.Tensor, grads: torch.Tensor) -> torch.futures.Future[None]:
    """Answers once the step has been applied, without holding a thread."""
    global applied
    with lock:
        result = applied
        submitted.append((ids, grads))
        if len(submitted) < world:
            return result
        for part in submitted:
            table.apply(*part)
        submitted.clear()
        applied = torch.futures.Future()
    result.set_result(None)
    return result


def check(name: str) -> None:
    WORKLOADS[name].check(table.rows)


def join(node: str, rank: int, trainers: int, store: str) -> None:
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=2, init_method=store, rpc_timeout=120
    )
    rpc.init_rpc(  # type: ignore[no-untyped-call]
        node, rank=rank, world_size=trainers + 1, rpc_backend_options=options
    )


def serve(name: str, store: str) -> None:
    global table, world
    table, world = DenseTable(WORKLOADS[name]), WORKLOADS[name].world
    join("ps", world, world, store)
    rpc.shutdown()


def train(name: str, rank: int, store: str) -> None:
    workload = WORKLOADS[name]
    ids = [torch.from_numpy(batch) for batch in workload.batches(rank)]
    grads = torch.from_numpy(workload.grads(rank))
    join(f"rank{rank}", rank, workload.world, store)
    server = rpc.get_worker_info("ps")

    def step(batch: int) -> None:
        rpc.rpc_sync(server, pull, (ids[batch],))
        if name != "fetch":
            rpc.rpc_sync(server, commit, (ids[batch], grads))

    times = WORKLOADS[name].timed(step)
    if rank == 0:
        rpc.rpc_sync(server, check, (name,))
        rows = rpc.rpc_sync(server, pull, (ids[0],)).numpy()
        WORKLOADS[name].check(rows, ids[0].numpy())
        harness.report(times)
    rpc.shutdown()


def main(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:  # A TCPStore would listen on every address.
        store = f"file://{folder}/store"
        trainers = [(train, name, rank, store) for rank in range(WORKLOADS[name].world)]
        harness.launch((serve, name, store), *trainers)


if __name__ == "__main__":
    main(*sys.argv[1:])
