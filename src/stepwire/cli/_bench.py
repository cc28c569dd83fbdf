"""`stepwire bench`."""

import argparse
import contextlib
import dataclasses
import multiprocessing
import secrets
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import stepwire as sw
from stepwire._waits import wait_for_any
from stepwire.cli import _moving, _servers
from stepwire.cli._workloads import LR, WARMUP, WORKLOADS, Rows, Workload, scatter

_Keys = list[NDArray[np.uint64]]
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
    keys = [scatter(np.arange(each.start, each.stop)) for each in workload.table_ranges()]
    rows = np.split(
        workload.initial_table(), np.cumsum([len(each) for each in keys[:-1]], dtype=int)
    )
    with _scratch_tables(workload, urls, timeout) as (client, tables):
        for table, own in zip(tables, keys, strict=True):
            table.assign(own, rows.pop(0))
        before = client.stats()[0]["seconds"]
        seconds = _run_ranks(workload, urls, timeout, [table.name for table in tables])
        after, steps = client.stats()[0]["seconds"], WARMUP + workload.steps
        workload.check(np.concatenate([t.pull(own) for t, own in zip(tables, keys, strict=True)]))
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
                tables.append(client.table(name, workload.dim, optimizer=sw.SGD(LR)))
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
    keys, grads = [scatter(batch) for batch in workload.batches(rank)], workload.grads(rank)
    with sw.connect(urls, timeout=timeout) as client:
        tables = [client.table(name) for name in names]
        out = None
        if workload.in_place:
            out, plain, grads = client.empty(grads.shape), grads, client.empty(grads.shape)
            grads[:] = plain
        if len(tables) == 1:
            with tables[0].session(rank, workload.world) as session:
                return workload.timed(_table_step(workload, session, keys, grads, out))
        with client.session(tables, rank, workload.world) as model:
            return workload.timed(_model_step(model, names, keys, grads, out))


def _table_step(
    workload: Workload, session: sw.Session, keys: _Keys, grads: Rows, out: Rows | None
) -> _Step:
    def step(batch: int) -> None:
        session.pull(keys[batch], out)
        if workload.commits:
            session.commit(keys[batch], grads)

    return step


def _model_step(
    session: sw.ModelSession, names: list[str], keys: _Keys, grads: Rows, out: Rows | None
) -> _Step:
    pulls = [dict(zip(names, np.split(batch, len(names)), strict=True)) for batch in keys]
    shares = dict(zip(names, np.split(grads, len(names)), strict=True))
    outs = None if out is None else dict(zip(names, np.split(out, len(names)), strict=True))
    commits = [{name: (pull[name], shares[name]) for name in names} for pull in pulls]

    def step(batch: int) -> None:
        session.pull(pulls[batch], outs)
        session.commit(commits[batch])

    return step
