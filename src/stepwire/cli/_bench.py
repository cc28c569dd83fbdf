"""`stepwire bench`."""

import argparse
import contextlib
import dataclasses
import multiprocessing
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import stepwire as sw
from stepwire._waits import wait_for_any
from stepwire.cli import _moving, _servers
from stepwire.cli._workloads import WARMUP, WORKLOADS, Workload, scatter

_Step = Callable[[int], None]
_PROBE_SECONDS = 5.0


class Measured(NamedTuple):
    seconds: list[float]  # The time that each of rank 0's steps took.
    server: dict[str, float]  # Where the first shard's time went, for each step.

    def describe_server(self) -> str:
        spent = self.server
        if not spent["shared_work"]:
            return ""
        phases = {name: spent[name] for name in ("pulling", "merging", "finding", "writing")}
        phases["the rest"] = spent["busy"] - sum(phases.values())
        serial = spent["busy"] - spent["shared"]
        listed = ", ".join(f"{name} {each * 1e6:,.0f}" for name, each in phases.items())
        return f"server us: {listed}; {serial / (serial + spent['shared_work']):.0%} serial"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Times the workloads of docs/reference/performance.md from this machine, and checks each "
        "result. It fills tables named stepwire-bench-*, which take up to 1.6 GB over all shards. "
        "Each is dropped afterwards."
    )
    _servers.add_shards(parser)
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="may be repeated (default: all)"
    )
    parser.add_argument(
        "--max-rows", type=int, metavar="N", help="use smaller tables, which flatters the figures"
    )
    parser.add_argument(
        "--in-place", action="store_true", help="use the arrays of client.empty(), not plain ones"
    )


def run(options: argparse.Namespace) -> None:
    if options.max_rows is not None and options.max_rows < 1:
        raise ValueError(f"--max-rows must be at least 1, not {options.max_rows}")
    urls = _servers.required(options.urls)
    _moving.end_on_sigterm_as_on_ctrl_c()
    for count, name in enumerate(options.workload or WORKLOADS):
        workload = WORKLOADS[name]
        universe = min(workload.universe, options.max_rows or workload.universe)
        workload = dataclasses.replace(workload, universe=max(universe, workload.tables))
        workload = dataclasses.replace(workload, in_place=options.in_place)
        measured = measure(workload, urls, options.timeout)
        median, p99 = np.percentile(measured.seconds, [50, 99])
        if count == 0:
            print(f"{'':8}{'median us':>12}{'p99 us':>12}{'rows a second':>16}")
        rate = workload.world * workload.rows / median
        line = f"{name:8}{median * 1e6:12,.1f}{p99 * 1e6:12,.1f}{rate:16,.0f}"
        print(f"{line}  {measured.describe_server()}".rstrip(), flush=True)


def measure(workload: Workload, urls: list[str], timeout: float) -> Measured:
    """Each rank has a process of its own."""
    with _scratch_tables(workload, urls, timeout) as (client, tables):
        check = workload.fill(tables)
        before = client.stats()[0]["seconds"]
        seconds = _run_ranks(workload, urls, timeout, [table.name for table in tables])
        after, steps = client.stats()[0]["seconds"], WARMUP + workload.steps
        check()
    return Measured(seconds, {name: (after[name] - before[name]) / steps for name in before})


@contextlib.contextmanager
def _scratch_tables(
    workload: Workload, urls: list[str], timeout: float
) -> Iterator[tuple[sw.Client, list[sw.Table]]]:
    prefix = f"stepwire-bench-{workload.name}-{secrets.token_hex(6)}"
    names = [f"{prefix}-{number}" for number in range(workload.tables)]
    tables: list[sw.Table] = []
    with sw.connect(urls, timeout) as client:
        try:
            for name in names:
                tables.append(client.table(name, workload.dim, **workload.settings()))
            yield client, tables
        except BaseException as failure:
            try:
                # Servers that have stopped must not hold the failure up for a whole timeout.
                sw.connect(urls, min(timeout, _PROBE_SECONDS)).close()
                for table in tables:
                    table.abort()
                for name in names:
                    client.drop(name)
            except sw.StepwireError:  # The first failure is the one to tell.
                if isinstance(failure, KeyboardInterrupt):
                    left = f"`stepwire drop` removes the tables {prefix}-N, which may be left"
                    raise KeyboardInterrupt(f"interrupted; {left}") from None
            raise
        for name in names:
            client.drop(name)


def _run_ranks(
    workload: Workload, urls: list[str], timeout: float, names: list[str]
) -> list[float]:
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workload.world, multiprocessing.get_context("spawn")) as pool:
        try:
            # The ranks inherit the mask, so that Ctrl-C is this process's alone to deal with.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                ranks = [
                    pool.submit(_train, workload, urls, timeout, names, rank)
                    for rank in range(workload.world)
                ]
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            running = set(ranks)
            while running:
                wait_for_any(running)
                for rank in [each for each in running if each.done()]:
                    rank.result()
                    running.remove(rank)
        except BrokenExecutor:
            raise ValueError("a rank was killed; if for lack of memory, try --max-rows") from None
        except BaseException:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise
    return ranks[0].result()


def _train(
    workload: Workload, urls: list[str], timeout: float, names: list[str], rank: int
) -> list[float]:
    workload.enter(rank)
    keys, grads = [scatter(batch) for batch in workload.batches(rank)], workload.grads(rank)
    with sw.connect(urls, timeout=timeout) as client:
        tables = [client.table(name) for name in names]
        out = None
        if workload.in_place:
            out, plain, grads = client.empty(grads.shape), grads, client.empty(grads.shape)
            grads[:] = plain
        if len(tables) == 1:
            with tables[0].session(rank, workload.world, wire=workload.wire) as session:
                commits = [(batch, grads) for batch in keys]
                return workload.timed(_step(workload, session, keys, commits, out))
        pulls = [_by_name(names, batch) for batch in keys]
        shares, outs = _by_name(names, grads), None if out is None else _by_name(names, out)
        batches = [({name: (pull[name], shares[name]) for name in names},) for pull in pulls]
        with client.session(tables, rank, workload.world, wire=workload.wire) as model:
            return workload.timed(_step(workload, model, pulls, batches, outs))


def _by_name(names: list[str], array: NDArray[Any]) -> dict[str, NDArray[Any]]:
    return dict(zip(names, np.split(array, len(names)), strict=True))


def _step(
    workload: Workload, session: Any, pulls: list[Any], commits: list[Any], out: Any
) -> _Step:
    """`commits` has the arguments of each batch's commit."""
    pending: list[Any] = []

    def step(batch: int) -> None:
        if pending:
            pending.pop().wait()
        else:
            session.pull(pulls[batch], out)
        if workload.ahead:
            pending.append(session.prefetch(pulls[(batch + 1) % len(pulls)], out, ahead=1))
        if workload.compute_seconds:
            time.sleep(workload.compute_seconds)
        if workload.commits:
            session.commit(*commits[batch])

    return step
