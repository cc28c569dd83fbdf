"""Two ranks train 26 pooled tables, which are ours or TorchRec's. Arguments: FOLDER CONTENDER.

CONTENDER is ours or torchrec. It prints the step times for each size of bag, and leaves the final
weights in FOLDER.
"""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

import stepwire as sw
from perf import harness
from perf.test_torch import DIM, EPS, NAMES, ROWS, TABLES
from stepwire.cli._workloads import BATCHES, LR, Workload
from stepwire.torch import distribute

WORLD, SAMPLES = 2, 1024
# The timed steps, by the size of a bag.
STEPS = {1: 96, 20: 32}
WARMUP = 8
# Each contender has its own random numbers, so all weights start from a constant.
START = 0.5


class Trainer(NamedTuple):
    model: nn.Module
    step: Callable[[Any, Any, Tensor], None]  # It takes a batch, the next one and a gradient.


def collection() -> Any:
    start = {"weight_init_min": START, "weight_init_max": START}
    tables = [
        torchrec.EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name], **start)
        for name in NAMES
    ]
    return torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))


def ours(stack: contextlib.ExitStack, url: str, prefix: str) -> Trainer:
    model = collection()
    local = torch.optim.Adagrad(model.parameters(), LR, eps=EPS)
    model, optimizer = distribute(model, local, stack.enter_context(sw.connect(url)), prefix=prefix)
    stack.enter_context(optimizer)

    def step(batch: Any, _: Any, gradient: Tensor) -> None:
        optimizer.zero_grad()
        model(batch).values().backward(gradient)
        optimizer.step()

    return Trainer(model, step)


def sharded() -> Trainer:
    model = collection()
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": LR, "eps": EPS})
    sharders = [EmbeddingBagCollectionSharder(fused_params={"stochastic_rounding": False})]
    # A CPU can also shard by column or replicate, and neither is faster.
    best = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    planner = EmbeddingShardingPlanner(
        Topology(WORLD, "cpu"), SAMPLES, constraints=dict.fromkeys(NAMES, best)
    )
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=plan, sharders=sharders
    )
    tables = model.module
    sent: list[tuple[Any, Any]] = []

    def send(batch: Any) -> tuple[Any, Any]:
        context = tables.create_context()
        return context, tables.input_dist(context, batch).wait()

    def step(batch: Any, following: Any, gradient: Tensor) -> None:
        """The next batch's ids travel during this one's work, as in TrainPipelineSparseDist."""
        context, ids = sent.pop() if sent else send(batch)
        sent.append(send(following))
        tables.compute_and_output_dist(context, ids.wait()).values().backward(gradient)

    return Trainer(model, step)


def jagged(ids: Tensor, bag: int) -> Any:
    lengths = torch.full((len(ids) // bag,), bag, dtype=torch.int32)
    return torchrec.KeyedJaggedTensor(NAMES, ids, lengths=lengths)


def timed(trainer: Trainer, rank: int, bag: int) -> list[float]:
    zipf = Workload("", DIM, 1, SAMPLES * bag, ROWS, skewed=True, steps=0)
    streams = range(rank * TABLES, (rank + 1) * TABLES)
    batches = [
        jagged(torch.from_numpy(np.concatenate([zipf.indices(n, batch) for n in streams])), bag)
        for batch in range(BATCHES)
    ]
    torch.manual_seed(rank)
    # It is positive, so that no sum is near 0, where Adagrad would magnify its rounding.
    # The tables share it, so that TorchRec need not put its output in their order.
    gradient = (torch.rand(SAMPLES, DIM) + 0.1).repeat(1, TABLES)
    dist.barrier()
    ends = [time.perf_counter()]
    for count in range(WARMUP + STEPS[bag]):
        trainer.step(batches[count % BATCHES], batches[(count + 1) % BATCHES], gradient)
        ends.append(time.perf_counter())
    seconds: list[float] = np.diff(ends)[WARMUP:].tolist()
    return seconds


def weights_path(folder: Path, contender: str, bag: int, rank: int) -> Path:
    return folder / f"{contender}-{bag}-{rank}.npy"


def train(folder: Path, contender: str, url: str, store: str, rank: int) -> None:
    dist.init_process_group("gloo", store, timedelta(seconds=60), WORLD, rank)
    seconds = {}
    for bag in STEPS:
        with contextlib.ExitStack() as stack:
            trainer = ours(stack, url, f"{bag}.") if url else sharded()
            seconds[bag] = timed(trainer, rank, bag)
            # A forward reads the weights in one way, wherever they are kept.
            with torch.no_grad():
                weights = trainer.model(jagged(torch.arange(rank, ROWS, WORLD).repeat(TABLES), 1))
            np.save(weights_path(folder, contender, bag, rank), [weights[n].numpy() for n in NAMES])
    dist.barrier()
    if rank == 0:
        print(json.dumps(seconds), flush=True)
    dist.destroy_process_group()


def main(folder: str, contender: str) -> None:
    with contextlib.ExitStack() as stack:
        # A TCPStore would listen on every address.
        store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        url = ""
        if contender == "ours":
            _, url = stack.enter_context(harness.serving("tcp://127.0.0.1:0"))
        harness.launch(*[(train, Path(folder), contender, url, store, n) for n in range(WORLD)])


if __name__ == "__main__":
    main(*sys.argv[1:])
