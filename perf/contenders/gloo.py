"""A dense table on every rank, kept equal over gloo. Argument: WORKLOAD.

It uses isend and irecv, which are quicker than all_gather or a sparse all_reduce.
"""

import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

from perf import harness
from perf.contenders.dense import DenseTable
from stepwire.cli._workloads import WORKLOADS, Workload


def train(workload: Workload, rank: int, store: str) -> None:
    workload.enter(rank)
    world = workload.world
    dist.init_process_group("gloo", store, timedelta(seconds=60), world, rank)
    table, batches = DenseTable(workload), workload.batches(rank)
    ids = [torch.from_numpy(batch) for batch in batches]
    grads = torch.from_numpy(workload.grads(rank))
    inboxes = {
        other: (torch.empty_like(ids[0]), torch.empty_like(grads))
        for other in range(world)
        if other != rank
    }

    def step(batch: int) -> None:
        table.pull(batches[batch])
        own = ids[batch], grads
        pending = [dist.irecv(x, r, tag=t) for r in inboxes for t, x in enumerate(inboxes[r])]
        pending += [dist.isend(x, r, tag=t) for r in inboxes for t, x in enumerate(own)]
        for work in filter(None, pending):
            work.wait()
        for source in range(world):
            table.apply(*inboxes.get(source, own))

    dist.barrier()
    times = workload.timed(step)
    dist.barrier()
    workload.check(table.rows)
    dist.barrier()
    if rank == 0:
        harness.report(times)
    dist.destroy_process_group()


def main(workload: Workload) -> None:
    with tempfile.TemporaryDirectory() as folder:  # A TCPStore would listen on every address.
        store = f"file://{folder}/store"
        harness.launch(*[(train, workload, rank, store) for rank in range(workload.world)])


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]])
