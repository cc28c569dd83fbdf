"""What the PyTorch examples share: their options, a server, a process for each rank, and the loop.

A program describes its model and data as a `Task`, and calls `run`. Once an epoch does worse on
held-out data than the one before it, training stops and goes back to that one.
"""

import argparse
import contextlib
import copy
import csv
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

import stepwire as sw
from stepwire.torch import distribute

THREADS = 2  # Of each rank, in half-async mode.
MODES: dict[str, Any] = {
    "plain": None,
    "sync": sw.Sync(),
    "async": sw.Async(staleness=4),
    "half-async": sw.HalfAsync(threads=THREADS),
    "geo": sw.Geo(every=10),
}
Data = TypeVar("Data")
Indices = NDArray[np.int64]
Trainer = tuple[torch.nn.Module, Any]  # And its optimizer.


class Task(Protocol):
    metric: str
    items: int  # In an epoch.
    batch_size: int  # In items.
    examples_in_item: int

    def build(self, client: sw.Client | None) -> Trainer:
        """A model whose forward gives a batch's loss. There is no client in plain mode."""

    def batch(self, chosen: Indices, random: np.random.Generator) -> tuple[Any, ...]:
        """The model's arguments for these items."""

    def evaluate(self, model: Any) -> float: ...


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def options(description: str | None, epochs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--mode", choices=MODES, default="sync", help="plain is PyTorch alone, in one process")
    add("--ranks", type=positive, default=2, help="trainer processes (default 2)")
    add("--epochs", type=positive, default=epochs, help=f"at most (default {epochs})")
    add("--steps", type=positive, help="end each epoch after this many steps")
    add("--seconds", type=positive, help="only measure the speed, for this long")
    return parser


def load(reader: Callable[[Any], Data], path: Path | None) -> Data:
    try:
        return reader(path)
    except UnicodeDecodeError as error:
        sys.exit(f"{path}: not UTF-8 ({error.reason}); save it as UTF-8")
    except (OSError, EOFError, ValueError, csv.Error) as error:
        sys.exit(f"{path}: {str(error).strip()}")


def run(task: Task, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    if args.mode == "plain":
        Job(task, args, world=1, url=None).train(rank=0)
        return
    url = f"shm://example-{os.getpid()}"
    # The ranks are forked first, so that they share the data and inherit no threads.
    ranks = torch.multiprocessing.start_processes(  # type: ignore[attr-defined, no-untyped-call]
        Job(task, args, args.ranks, url).train, (), args.ranks, join=False, start_method="fork"
    )
    with sw.Server(url):
        while not ranks.join():
            pass


class Best:
    """Keeps the best epoch. The servers have all the parameters, except in plain mode."""

    def __init__(self, task: Task, trainer: Trainer, client: sw.Client | None, path: Path) -> None:
        self.task, self.client, self.path = task, client, path
        self.model, self.optimizer = trainer
        self.quality = -np.inf

    @torch.no_grad()
    def improves(self, line: str) -> bool:
        """Ends the epoch's line with its quality. If that has fallen, it goes back an epoch."""
        task, model, client = self.task, self.model, self.client
        print(f"{line}, {task.metric} {(quality := task.evaluate(model)):.4f}", flush=True)
        if not quality < self.quality:
            self.quality = quality
            if client:
                client.save(self.path)
            else:
                torch.save(model.state_dict(), self.path)
            return True
        if client:
            client.load(self.path)
            self.optimizer.close()  # This renews the model's copies of the dense parameters.
        else:
            model.load_state_dict(torch.load(self.path))
        print(f"back at the epoch before: {task.metric} {task.evaluate(model):.4f}", flush=True)
        return False


class Job:
    def __init__(self, task: Task, args: argparse.Namespace, world: int, url: str | None) -> None:
        self.task, self.args, self.world, self.url = task, args, world, url
        self.threads = THREADS if args.mode == "half-async" else 1
        self.barrier = multiprocessing.Barrier(world)
        self.examples_done = multiprocessing.Value("q", 0)  # In this epoch, by all ranks.
        self.stopped = multiprocessing.Event()
        self.client: sw.Client | None = None

    def build(self, rank: int) -> list[Trainer]:
        torch.manual_seed(0)
        if self.url is None:
            return [self.task.build(None)]
        self.client = client = sw.connect(self.url)
        model, optimizer = self.task.build(client)
        session = {"rank": rank, "world": self.world, "mode": MODES[self.args.mode]}
        first = distribute(model, optimizer, client, dense_on_server=True, **session)
        # Each thread trains a copy, and the copies share the rank's sessions.
        return [first, *(copy.deepcopy(first) for _ in range(self.threads - 1))]

    def train(self, rank: int) -> None:
        trainers = self.build(rank)
        with tempfile.TemporaryDirectory() as folder:
            best = Best(self.task, trainers[0], self.client, Path(folder) / "best")
            for epoch in range(1, 1 + (1 if self.args.seconds else self.args.epochs)):
                self.barrier.wait()
                if self.stopped.is_set():
                    return
                line = f"epoch {epoch}: {self.train_epoch(rank, trainers, epoch):,.0f} examples/s"
                if rank == 0 and self.args.seconds:
                    print(line, flush=True)
                elif rank == 0 and not best.improves(line):
                    self.stopped.set()

    def train_epoch(self, rank: int, trainers: list[Trainer], epoch: int) -> float:
        """Returns the examples a second, on rank 0."""
        task, args, began = self.task, self.args, time.perf_counter()
        total = None if args.seconds or args.steps else task.items * task.examples_in_item
        bar = tqdm(desc=f"epoch {epoch}", total=total, unit="", unit_scale=True, disable=rank > 0)
        workers = range(rank * self.threads, (rank + 1) * self.threads)
        first, *others = zip(trainers, (self.share(epoch, each) for each in workers), strict=True)
        with ThreadPoolExecutor() as pool:
            running = [pool.submit(self.loop, *each, bar) for each in others]
            self.loop(*first, bar)
            for thread in running:
                thread.result()
        self.barrier.wait()
        if rank == 0:
            bar.update(self.examples_done.value - bar.n)
            bar.close()
            self.examples_done.value = 0
        return float(bar.n) / (time.perf_counter() - began)

    def share(self, epoch: int, worker: int) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """One thread's batches, with their sizes. With --seconds, it repeats them for that long."""
        task, seconds = self.task, self.args.seconds
        order = np.random.default_rng(epoch).permutation(task.items)
        mine = order[worker :: self.world * self.threads]
        random, began = np.random.default_rng([epoch, worker]), time.perf_counter()
        starts = range(0, len(mine), task.batch_size)[: self.args.steps]
        for start in itertools.cycle(starts) if seconds else starts:
            if seconds and time.perf_counter() - began > seconds:
                return
            chosen = mine[start : start + task.batch_size]
            yield len(chosen) * task.examples_in_item, task.batch(chosen, random)

    def loop(self, trainer: Trainer, share: Iterator[tuple[int, Any]], bar: "tqdm[Any]") -> None:
        model, optimizer = trainer
        # Leaving the block tells the other ranks not to wait for more steps of this one.
        with optimizer if self.url else contextlib.nullcontext():
            for size, batch in share:
                optimizer.zero_grad()
                model(*batch).backward()
                optimizer.step()
                with self.examples_done.get_lock():
                    self.examples_done.value += size
                    bar.update(self.examples_done.value - bar.n)
