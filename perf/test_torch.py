"""A whole PyTorch step on 26 pooled tables: forward, backward and Adagrad.

Converted models go to `stepwire serve` over shm. Their peers keep the tables in this process.
"""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn

import stepwire as sw
from perf import harness
from stepwire.cli._workloads import BATCHES, LR, Workload
from stepwire.torch import distribute, prefetch

TABLES, ROWS, DIM, EPS = 26, 100_000, 16, 1e-8
NAMES = [f"f{n}" for n in range(TABLES)]
# A shared host changes speed all the time, so the contenders take many short turns.
TURNS = 6


class Contender(NamedTuple):
    step: Callable[[int], None]
    weights: Callable[[], list[Tensor]]


class Case:
    def __init__(self, samples: int, bag: int) -> None:
        count = samples * bag
        zipf = Workload("", DIM, 1, count, ROWS, skewed=True, steps=0)
        self.ids = [
            torch.from_numpy(np.concatenate([zipf.indices(n, batch) for n in range(TABLES)]))
            for batch in range(BATCHES)
        ]
        self.columns = [each.view(TABLES, samples, bag).unbind() for each in self.ids]
        self.lengths = torch.full((TABLES * samples,), bag, dtype=torch.int32)
        self.offsets = torch.arange(TABLES * samples + 1) * bag
        torch.manual_seed(0)
        self.initial = torch.rand(TABLES, ROWS, DIM)
        # They are positive, so that no sum is near 0, where Adagrad would magnify its rounding.
        self.gradient = torch.rand(samples, TABLES * DIM) + 0.1


def fbgemm(case: Case) -> Contender:
    tables = SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)] * TABLES,
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
        stochastic_rounding=False,
    )
    for weight, values in zip(tables.split_embedding_weights(), case.initial, strict=True):
        weight.copy_(values)
    return Contender(
        lambda batch: tables(case.ids[batch], case.offsets).backward(case.gradient),
        tables.split_embedding_weights,
    )


def trained(
    case: Case, model: nn.Module, forward: Callable[[int], Tensor], convert: Any = None
) -> Contender:
    def bags() -> list[Any]:
        return [each for each in model.modules() if isinstance(each, nn.EmbeddingBag)]

    for each, values in zip(bags(), case.initial, strict=True):
        each.weight.data.copy_(values)
    optimizer: torch.optim.Optimizer = torch.optim.Adagrad(model.parameters(), LR, eps=EPS)
    if convert is not None:
        _, optimizer = convert(model, optimizer)

    def step(batch: int) -> None:
        optimizer.zero_grad()
        forward(batch).backward(case.gradient)  # type: ignore[no-untyped-call]
        optimizer.step()

    return Contender(step, lambda: [(b.to_torch(ROWS) if convert else b).weight for b in bags()])


def collection(case: Case, client: sw.Client) -> Contender:
    model = torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in NAMES]
    )
    given = [torchrec.KeyedJaggedTensor(NAMES, ids, lengths=case.lengths) for ids in case.ids]
    convert = partial(distribute, client=client)
    return trained(case, model, lambda batch: model(given[batch]).values(), convert)


def modules(case: Case, client: sw.Client | None = None, prefetches: bool = False) -> Contender:
    model = nn.ModuleList(nn.EmbeddingBag(ROWS, DIM, mode="sum", sparse=True) for _ in NAMES)

    def forward(batch: int) -> Tensor:
        inputs = list(zip(model, case.columns[batch], strict=True))
        if prefetches:
            prefetch(inputs)
        return torch.cat([module(ids) for module, ids in inputs], 1)

    convert = client and partial(distribute, client=client, prefix=f"{prefetches}.")
    return trained(case, model, forward, convert)


def median_seconds(contenders: dict[str, Contender]) -> dict[str, float]:
    """Each has the better of one thread and two."""
    times: dict[str, dict[int, list[float]]] = {name: {1: [], 2: []} for name in contenders}
    for turn in range(1 + TURNS):
        torch.set_num_threads(threads := 1 + turn % 2)
        for name, contender in contenders.items():
            for batch in range(BATCHES):
                start = time.perf_counter()
                contender.step(batch)
                if turn:
                    times[name][threads].append(time.perf_counter() - start)
    return {name: float(min(map(np.median, each.values()))) for name, each in times.items()}


@pytest.fixture
def client() -> Iterator[sw.Client]:
    with harness.serving(f"shm://torch-{os.getpid()}") as (_, url), sw.connect(url) as connected:
        yield connected


@pytest.mark.timeout(600)
@pytest.mark.parametrize("bag", [1, 20])
@pytest.mark.parametrize("samples", [128, 1024])
def test_torch_step(client: sw.Client, report: harness.Report, samples: int, bag: int) -> None:
    case = Case(samples, bag)
    contenders = {
        "FBGEMM": fbgemm(case),
        "collection": collection(case, client),
        "plain": modules(case),
        "modules": modules(case, client),
        "with prefetch": modules(case, client, prefetches=True),
    }
    seconds = median_seconds(contenders)
    for contender in contenders.values():
        torch.testing.assert_close(
            contender.weights(), contenders["FBGEMM"].weights(), rtol=1e-3, atol=1e-3
        )
    peers = {"collection": "FBGEMM", "modules": "plain", "with prefetch": "plain"}
    figures = (
        f"{name} {seconds[name] * 1e6:,.0f} us, {seconds[peer] / seconds[name]:.2f} x {peer}"
        for name, peer in peers.items()
    )
    report(f"{samples} samples, bags of {bag}: {'; '.join(figures)}")
