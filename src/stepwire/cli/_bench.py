"""`stepwire bench`."""

import argparse
import contextlib
import dataclasses
import multiprocessing
import secrets
import signal
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed

import numpy as np

import stepwire as sw
from stepwire.cli import _moving, _servers
from stepwire.cli._workloads import LR, WORKLOADS, Workload, scatter


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Times the workloads of docs/performance.md from this machine, and checks each result. It "
        "fills tables named stepwire-bench-*, which take up to 1.6 GB over all shards. Each is "
        "dropped afterwards."
    )
    _servers.add_shards(parser)
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="may be repeated (default: all)"
    )
    parser.add_argument(
        "--max-rows", type=int, metavar="N", help="use smaller tables, which flatters the figures"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if options.max_rows is not None and options.max_rows < 1:
        raise ValueError(f"--max-rows must be at least 1, not {options.max_rows}")
    urls = _servers.required(options.urls)
    _moving.end_on_sigterm_as_on_ctrl_c()
    for count, name in enumerate(options.workload or WORKLOADS):
        workload = WORKLOADS[name]
        universe = min(workload.universe, options.max_rows or workload.universe)
        workload = dataclasses.replace(workload, universe=universe)
        median, p99 = np.percentile(measure(workload, urls, options.timeout), [50, 99])
        if count == 0:
            print(f"{'':8}{'median us':>12}{'p99 us':>12}{'rows a second':>16}")
        rate = workload.world * workload.rows / median
        print(f"{name:8}{median * 1e6:12,.1f}{p99 * 1e6:12,.1f}{rate:16,.0f}", flush=True)


def measure(workload: Workload, urls: list[str], timeout: float) -> list[float]:
    """The seconds of each of rank 0's steps, with a process for each rank."""
    keys = scatter(np.arange(workload.universe))
    with sw.connect(urls, timeout=timeout) as client, _scratch_table(client, workload) as table:
        table.assign(keys, workload.initial_table())
        seconds = _run_ranks(workload, urls, timeout, table.name)
        workload.check(table.pull(keys))
    return seconds


@contextlib.contextmanager
def _scratch_table(client: sw.Client, workload: Workload) -> Iterator[sw.Table]:
    name, table = f"stepwire-bench-{workload.name}-{secrets.token_hex(4)}", None
    try:
        table = client.table(name, workload.dim, optimizer=sw.SGD(LR))
        yield table
    except BaseException:
        with contextlib.suppress(sw.StepwireError):  # The first failure is the one to tell.
            if table is not None:
                table.abort()
            client.drop(name)
        raise
    client.drop(name)


def _run_ranks(workload: Workload, urls: list[str], timeout: float, table: str) -> list[float]:
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workload.world, multiprocessing.get_context("spawn")) as pool:
        try:
            # The ranks inherit the mask, so that Ctrl-C is this process's alone to deal with.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                ranks = [
                    pool.submit(_train, workload, urls, timeout, table, rank)
                    for rank in range(workload.world)
                ]
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for rank in as_completed(ranks):
                rank.result()
        except BrokenExecutor:
            raise ValueError("a rank was killed; if for lack of memory, try --max-rows") from None
        except BaseException:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise
    return ranks[0].result()


def _train(
    workload: Workload, urls: list[str], timeout: float, table: str, rank: int
) -> list[float]:
    keys, grads = [scatter(batch) for batch in workload.batches(rank)], workload.grads(rank)
    with (
        sw.connect(urls, timeout=timeout) as client,
        client.table(table).session(rank, workload.world) as session,
    ):

        def step(batch: int) -> None:
            session.pull(keys[batch])
            if workload.commits:
                session.commit(keys[batch], grads)

        return workload.timed(step)
