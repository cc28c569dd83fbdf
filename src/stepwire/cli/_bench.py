"""`stepwire bench`."""

import argparse
import dataclasses
import multiprocessing
import secrets
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import stepwire as sw
from stepwire.cli._workloads import LR, WORKLOADS, Workload, scatter


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Times the workloads of docs/performance.md from this machine, and checks each result. It "
        "fills tables named stepwire-bench-*, which take up to 1.6 GB over all shards. They are "
        "emptied afterwards, but a server keeps their memory until it stops."
    )
    parser.add_argument("urls", nargs="+", metavar="URL", help="one for each shard")
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="may be repeated (default: all)"
    )
    parser.add_argument(
        "--max-rows", type=int, metavar="N", help="use smaller tables, which flatters the figures"
    )
    parser.add_argument(
        "--timeout", type=float, default=30, metavar="SECONDS", help="for each wait (default: 30)"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if options.max_rows is not None and options.max_rows < 1:
        raise ValueError(f"--max-rows must be at least 1, not {options.max_rows}")
    for count, name in enumerate(options.workload or WORKLOADS):
        workload = WORKLOADS[name]
        universe = min(workload.universe, options.max_rows or workload.universe)
        workload = dataclasses.replace(workload, universe=universe)
        median, p99 = np.percentile(measure(workload, options.urls, options.timeout), [50, 99])
        if count == 0:
            print(f"{'':8}{'median us':>12}{'p99 us':>12}{'rows a second':>16}")
        rate = workload.world * workload.rows / median
        print(f"{name:8}{median * 1e6:12,.1f}{p99 * 1e6:12,.1f}{rate:16,.0f}", flush=True)


def measure(workload: Workload, urls: list[str], timeout: float) -> list[float]:
    """The seconds of each of rank 0's steps, with a process for each rank."""
    if any(url.startswith("local:") for url in urls):
        raise ValueError(
            "ranks are processes of their own; start `stepwire serve` and give its URL"
        )
    keys, job = scatter(np.arange(workload.universe)), secrets.token_hex(8)
    with sw.connect(urls, timeout=timeout) as client:
        table = client.table(f"stepwire-bench-{workload.name}", workload.dim, optimizer=sw.SGD(LR))
        table.assign(keys, workload.initial_table())
        with ProcessPoolExecutor(workload.world, multiprocessing.get_context("spawn")) as pool:
            ranks = [
                pool.submit(_train, workload, urls, timeout, table.name, job, rank)
                for rank in range(workload.world)
            ]
            seconds, *_ = [rank.result() for rank in ranks]
        workload.check(table.pull(keys))
        table.delete(keys)
    return seconds


def _train(
    workload: Workload, urls: list[str], timeout: float, table: str, job: str, rank: int
) -> list[float]:
    keys, grads = [scatter(batch) for batch in workload.batches(rank)], workload.grads(rank)
    with (
        sw.connect(urls, timeout=timeout) as client,
        client.table(table).session(rank, workload.world, job=job) as session,
    ):

        def step(batch: int) -> None:
            session.pull(keys[batch])
            if workload.commits:
                session.commit(keys[batch], grads)

        return workload.timed(step)
