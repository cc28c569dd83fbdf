"""Trains DLRM on a file in Criteo's format, and carries on after any kill.

    stepwire serve --listen shm://dlrm &
    STEPWIRE_SERVERS=shm://dlrm torchrun --nproc-per-node 2 --max-restarts 3 dlrm.py FILE DIRECTORY

The last 20% of the lines are held out. Once an epoch does worse on them than the one before it,
training stops and goes back to that one. A job may be resumed with another number of ranks.
"""

import argparse
import os
from pathlib import Path

import criteo
import numpy as np
import torch
import training
from movielens import auc
from torch import Tensor, distributed, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import stepwire as sw
from stepwire.torch import Checkpoints, EmbeddingBagCollection, Optimizer

DIM, RATE, BATCH = 16, 0.03, 256  # A batch is that of all ranks together.
FEATURES = [f"category{n}" for n in range(26)]


class Dlrm(nn.Module):
    def __init__(self, client: sw.Client) -> None:
        super().__init__()
        # Any 64-bit id has a row, so there is no vocabulary to build.
        self.sparse = EmbeddingBagCollection(
            {name: client.table(name, DIM, optimizer=sw.RowwiseAdagrad(RATE)) for name in FEATURES}
        )
        self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, DIM), nn.ReLU())
        self.pairs = tuple(torch.triu_indices(1 + len(FEATURES), 1 + len(FEATURES), 1))
        width = DIM + len(self.pairs[0])
        self.top = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, counts: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(counts)
        pooled = self.sparse(dict(zip(FEATURES, ids.T, strict=True)))  # One round trip.
        vectors = torch.cat([dense, pooled], 1).view(len(dense), -1, DIM)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        scores: Tensor = self.top(torch.cat([dense, products], 1))[:, 0]
        return scores


class Data:
    def __init__(self, path: Path) -> None:
        clicked, counts, categories = criteo.read(path)
        self.lines = criteo.training_lines(clicked)
        self.clicked = torch.tensor(clicked.to_numpy(np.float32))
        self.counts = torch.tensor(counts.fillna(0).clip(0).to_numpy(np.float32)).log1p()
        self.ids = torch.tensor(sw.as_keys(categories.to_numpy(object)).view(np.int64))

    def batches(self, epoch: int) -> list[Tensor]:
        order = torch.randperm(self.lines, generator=torch.Generator().manual_seed(epoch))
        return list(order.tensor_split(max(self.lines // BATCH, 1)))

    @torch.no_grad()
    def held_out_auc(self, model: Dlrm) -> float:
        pieces = torch.split(torch.arange(self.lines, len(self.ids)), 8192)
        scores = torch.cat([model(self.counts[each], self.ids[each]) for each in pieces])
        return auc(scores.numpy(), self.clicked[self.lines :].numpy())


def train(data: Data, args: argparse.Namespace) -> None:
    rank, world = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = Dlrm(sw.connect())
    optimizer = Optimizer(model, torch.optim.Adagrad(model.parameters(), RATE), wire=args.wire)
    ddp = nn.parallel.DistributedDataParallel(model)
    checkpoints = Checkpoints(args.directory, model, optimizer)

    def say(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    at = checkpoints.restore() or {"epoch": 1, "batch": 0, "auc": 0.0}
    say(f"starting in epoch {at['epoch']}, after {at['batch']} of its batches")
    while at["epoch"] <= args.epochs:
        with optimizer:
            for batch in data.batches(at["epoch"])[at["batch"] :]:
                mine = batch[rank::world]
                optimizer.zero_grad()
                scores = ddp(data.counts[mine], data.ids[mine])
                loss = binary_cross_entropy_with_logits(scores, data.clicked[mine], reduction="sum")
                (loss * world / len(batch)).backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                at["batch"] += 1
                if at["batch"] % args.save_every == 0:
                    checkpoints.save(at)
        # Every rank computes the same figure, and so takes the same turn.
        say(f"epoch {at['epoch']}: AUC {(quality := data.held_out_auc(model)):.4f}")
        if quality < at["auc"]:
            checkpoints.restore("best")
            say(f"back at the epoch before: AUC {data.held_out_auc(model):.4f}")
            return
        at = {"epoch": at["epoch"] + 1, "batch": 0, "auc": quality}
        checkpoints.save(at, name="best")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("directory", type=Path, metavar="DIRECTORY", help="for the checkpoints")
    parser.add_argument("--epochs", type=training.positive, default=3, help="at most (default 3)")
    parser.add_argument(
        "--save-every", type=training.positive, default=1000, help="batches (default 1000)"
    )
    parser.add_argument(
        "--wire", choices=["float32", "bfloat16"], default="float32", help="how rows travel"
    )
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    loaded = training.load(Data, arguments.file)
    # After a restart, torchrun's store still has the addresses of the ranks that have died.
    store, own_rank, size = next(distributed.rendezvous("env://"))  # type: ignore[attr-defined]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    store = distributed.PrefixStore(attempt, store)  # type: ignore[attr-defined]
    distributed.init_process_group("gloo", store=store, rank=own_rank, world_size=size)
    train(loaded, arguments)
    distributed.destroy_process_group()
