"""Whether cost follows the work: rows, ranks, tables, idle time and the length of a run."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pytest

import stepwire as sw
from perf import model
from perf.harness import Report, processor_seconds, resident_bytes, serving
from stepwire.cli._workloads import BATCHES, WORKLOADS, scatter

DIM, UNIVERSE = 16, 2_000_000
Step = Callable[[int], object]
Served = tuple[int, str]


@pytest.fixture(params=["shm://scaling-bench", "tcp://127.0.0.1:0"], ids=["shm", "tcp"])
def served(request: pytest.FixtureRequest) -> Iterator[Served]:
    with serving(request.param) as pid_and_url:
        yield pid_and_url


def medians(*steps: Step, count: int = BATCHES, rounds: int = 6) -> list[float]:
    """Each one's median seconds. They take turns, so that a drifting machine slows them alike."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, seconds in zip(steps, times, strict=True):
            for batch in range(count):
                start = time.perf_counter()
                step(batch)
                seconds.append(time.perf_counter() - start)
    return [float(np.median(seconds[count:])) for seconds in times]


def filled(client: sw.Client, name: str) -> sw.Table:
    table = client.table(name, DIM)
    table.assign(scatter(np.arange(UNIVERSE)), np.zeros((UNIVERSE, DIM), np.float32))
    return table


def overlapped(sessions: list[sw.Session], rows: int) -> Step:
    """A step of `rows` in all, shared among sessions that one thread drives."""
    shape = BATCHES, len(sessions), rows // len(sessions)
    keys = scatter(np.random.default_rng(rows).integers(UNIVERSE, size=shape))
    grads = np.ones((shape[2], DIM), np.float32)
    pulled = np.empty((*shape[1:], DIM), np.float32)

    def step(batch: int) -> None:
        each = list(zip(sessions, keys[batch], pulled, strict=True))
        for pull in [session.prefetch(part, out) for session, part, out in each]:
            pull.wait()
        for pending in [session.submit(part, grads) for session, part, _ in each]:
            pending.wait()

    return step


def test_rows(served: Served, report: Report) -> None:
    sizes = [1_000, 10_000, 100_000, 1_000_000]
    with sw.connect(served[1]) as client, filled(client, "items").session() as session:
        times = medians(*[overlapped([session], rows) for rows in sizes], count=16)
        assert session.step == 6 * 16 * len(sizes)
    growth = ", ".join(f"{ratio:.1f}" for ratio in np.divide(times[1:], times[:-1]))
    report(f"steps of {sizes} rows: each takes {growth} x the one before")


def test_ranks(served: Served, report: Report) -> None:
    rows, worlds, steps = 53_248, [2, 8, 64], []
    with contextlib.ExitStack() as stack:
        connect = partial(
            sw.connect, served[1] + "?ring_bytes=262144" * served[1].startswith("shm")
        )
        clients = [stack.enter_context(connect()) for _ in range(max(worlds))]
        for world in worlds:
            name = filled(clients[0], f"world-{world}").name
            seats = [clients[rank].table(name).session(rank, world) for rank in range(world)]
            steps += [overlapped(seats, rows), overlapped(seats, world)]
        times = np.reshape(medians(*steps), (-1, 2)) * 1e3
        assert clients[0].table("world-64").step == 2 * 6 * BATCHES
    for world, (whole, frames) in zip(worlds, times, strict=True):
        report(f"{rows:,} rows among {world} ranks: {whole:.2f} ms; a row each: {frames:.2f} ms")
    if served[1].startswith("tcp"):
        row, call = times[0, 0] / 1e3 / rows, times[-1, 1] / 1e3 / worlds[-1]
        report(f"a model of ctr in ms, with {row * 1e9:.0f} ns a row, {call * 1e6:.0f} us a call:")
        for line in model.table(WORKLOADS["ctr"], row, call):
            report(line)


@pytest.mark.timeout(600)
def test_many_ranks(served: Served, report: Report) -> None:
    """The server's processor time for a step in which each rank has a row."""
    (pid, url), worlds, seconds = served, [50, 500], []
    for world in worlds:
        with contextlib.ExitStack() as stack:
            connect = partial(sw.connect, url + "?ring_bytes=65536" * url.startswith("shm"))
            tables = [stack.enter_context(connect()).table(f"{world}", DIM) for _ in range(world)]
            step = overlapped(
                [each.session(rank, world) for rank, each in enumerate(tables)], world
            )
            count, before = 200_000 // world, processor_seconds(pid)
            for batch in range(count):
                step(batch % BATCHES)
            seconds.append((processor_seconds(pid) - before) / count)
            assert tables[0].step == count
    report(f"the server's time for a step of {worlds} ranks: {seconds[1] / seconds[0]:.1f} x")


def spread(client: sw.Client, tables: int, keys_each: int) -> tuple[Step, Step]:
    """A step on so many tables, and one with the same keys on a single table."""
    count, universe = tables * keys_each, 100_000
    keys = scatter(np.random.default_rng(0).integers(universe, size=(BATCHES, count)))
    keys += np.arange(tables, dtype=np.uint64).repeat(keys_each)  # No two tables share a key.
    grads, names = np.ones((count, DIM), np.float32), [f"{n} of {tables}" for n in range(tables)]
    whole = client.table(f"all of {tables}", DIM).session()
    model = client.session([client.table(name, DIM) for name in names])
    pulls = [dict(zip(names, np.split(batch, tables), strict=True)) for batch in keys]
    commits = [{name: (each, grads[:keys_each]) for name, each in pull.items()} for pull in pulls]
    return (
        lambda batch: (model.pull(pulls[batch]), model.commit(commits[batch])),
        lambda batch: (whole.pull(keys[batch]), whole.commit(keys[batch], grads)),
    )


@pytest.mark.parametrize("tables", [26, 200])
def test_tables(served: Served, report: Report, tables: int) -> None:
    with sw.connect(served[1]) as client:
        many, one = medians(*spread(client, tables, 128), rounds=20)
        assert client.table(f"0 of {tables}").step == 20 * BATCHES
    report(f"{tables} tables of 128 keys: {many * 1e6:.0f} us, {many / one:.2f} x one table")


def test_undo(report: Report) -> None:
    workload, steps = WORKLOADS["ctr"], []
    keys = [list(map(scatter, workload.batches(rank))) for rank in range(workload.world)]
    grads, out = workload.grads(0), np.empty((workload.world, workload.rows, DIM), np.float32)

    def step(ranks: list[sw.Session], batch: int) -> None:
        for pull in [each.prefetch(keys[n][batch], out[n]) for n, each in enumerate(ranks)]:
            pull.wait()
        for pending in [each.submit(keys[n][batch], grads) for n, each in enumerate(ranks)]:
            pending.wait()

    with contextlib.ExitStack() as stack:
        for program in ("stepwire", "perf.without_undo"):
            names = [f"shm://{program}-{os.getpid()}-{shard}" for shard in range(2)]
            urls = [stack.enter_context(serving(name, program=program))[1] for name in names]
            table = stack.enter_context(sw.connect(urls)).table("items", DIM)
            steps.append(
                partial(step, [table.session(n, workload.world) for n in range(len(keys))])
            )
        undoable, plain = medians(*steps, rounds=30)
        assert table.step == 30 * BATCHES
    report(f"being able to undo adds {undoable / plain - 1:.1%} to a ctr step on two shards")


def test_long_run_then_idle(served: Served, report: Report) -> None:
    pid, url = served
    with sw.connect(url) as client, filled(client, "items").session() as session:
        step, memory = overlapped([session], 64), []
        for count in range(110_001):
            step(count % BATCHES)
            if count in (10_000, 110_000):
                memory.append([resident_bytes(pid), resident_bytes(os.getpid())])
        before = processor_seconds(pid)
        time.sleep(5)
        idle = (processor_seconds(pid) - before) / 5
        assert session.step == 110_001
    server, rank = np.subtract(memory[1], memory[0]) >> 10
    report(f"over 100,000 steps the server grew by {server} KiB and the rank by {rank} KiB")
    report(f"idle with a session open, the server used {idle:.1%} of a core")
