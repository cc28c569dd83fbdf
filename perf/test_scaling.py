"""Whether cost follows the work: rows, ranks, tables, idle time and the length of a run."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from perf import model
from perf.delay import delayed
from perf.harness import Report, resident_bytes, serving
from stepwire.cli._workloads import BATCHES, WORKLOADS, scatter

DIM, UNIVERSE = 16, 2_000_000
Step = Callable[[int], object]
Served = tuple[int, str]


@pytest.fixture(params=["shm://scaling-bench", "tcp://127.0.0.1:0"], ids=["shm", "tcp"])
def served(request: pytest.FixtureRequest) -> Iterator[Served]:
    with serving(request.param) as pid_and_url:
        yield pid_and_url


def medians(*steps: Step, count: int = BATCHES) -> list[float]:
    """Each one's median seconds. They take turns, so that a drifting machine slows them alike."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(6):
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


def step_over_tables(url: str) -> list[float]:
    """The seconds of a step on 1 table and on 26: submit to all, then pull the next rows of all."""
    keys, grads = np.arange(16), np.ones((16, DIM), np.float32)

    def step(sessions: list[sw.Session], _: int) -> None:
        for session in sessions:
            session.submit(keys, grads)
        for pull in [session.prefetch(keys) for session in sessions]:
            pull.wait()

    with sw.connect(url) as client:
        sessions = [client.table(f"field-{n}", DIM).session() for n in range(26)]
        times = medians(partial(step, sessions[:1]), partial(step, sessions))
        assert len({client.table(f"field-{n}").step for n in range(1, 26)}) == 1
    return times


def test_tables(served: Served, report: Report) -> None:
    one, all_26 = step_over_tables(served[1])
    report(f"a step on 1 small table: {one * 1e6:.0f} us; on 26: {all_26 * 1e6:.0f} us")


def test_tables_far_away(report: Report) -> None:
    with serving("tcp://127.0.0.1:0") as (_, url), delayed(url, 0.002) as far:
        one, all_26 = step_over_tables(far)
    report(f"with a round trip of {one * 1e3:.1f} ms, 26 tables take {all_26 / one:.2f} of them")


def test_long_run_then_idle(served: Served, report: Report) -> None:
    pid, url = served

    def processor_seconds() -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    with sw.connect(url) as client, filled(client, "items").session() as session:
        step, memory = overlapped([session], 64), []
        for count in range(110_001):
            step(count % BATCHES)
            if count in (10_000, 110_000):
                memory.append([resident_bytes(pid), resident_bytes(os.getpid())])
        before = processor_seconds()
        time.sleep(5)
        idle = (processor_seconds() - before) / 5
        assert session.step == 110_001
    server, rank = np.subtract(memory[1], memory[0]) >> 10
    report(f"over 100,000 steps the server grew by {server} KiB and the rank by {rank} KiB")
    report(f"idle with a session open, the server used {idle:.1%} of a core")
