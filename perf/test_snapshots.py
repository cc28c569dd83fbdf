"""What saves, compactions and followers cost a `ctr` job, and how fresh a follower is."""

import contextlib
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.typing import NDArray

import stepwire as sw
from perf.harness import Report, resident_bytes, serving
from stepwire.cli._workloads import BATCHES, LR, WORKLOADS, scatter

CTR, ROWS, CHUNK = WORKLOADS["ctr"], 20_000_000, 500_000
Seconds = NDArray[np.float64]
pytestmark = pytest.mark.timeout(900)


def fill(client: sw.Client, rows: int) -> sw.Table:
    table = client.table("items", CTR.dim, optimizer=sw.SGD(LR))
    for start in range(0, rows, CHUNK):
        table.assign(scatter(np.arange(start, start + CHUNK)), np.ones((CHUNK, CTR.dim), "f"))
    return table


def train(url: str, rank: int) -> Seconds:
    """When each step ended, until the session is aborted."""
    keys, grads, ends = (
        [scatter(batch) for batch in CTR.batches(rank)],
        CTR.grads(rank),
        list[float](),
    )
    with (
        sw.connect(url, 120) as client,
        contextlib.suppress(sw.SessionFailed),
        client.table("items").session(rank, CTR.world) as session,
    ):
        while True:
            session.pull(batch := keys[len(ends) % BATCHES])
            session.commit(batch, grads)
            ends.append(time.monotonic())
    return np.array(ends)


class Load:
    """Sorts the steps of a running job by what went on meanwhile."""

    def __init__(self, url: str, table: sw.Table) -> None:
        self._url, self._table = url, table
        self._spans: dict[str, list[tuple[float, float]]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with ProcessPoolExecutor(CTR.world, multiprocessing.get_context("spawn")) as pool:
            ranks = [pool.submit(train, self._url, rank) for rank in range(CTR.world)]
            try:
                wait_for(lambda: self._table.step > 100)
                yield
            finally:
                self._table.abort()
            self._ends = ranks[0].result()

    def during(self, name: str, work: Callable[[], object]) -> None:
        began = time.monotonic()
        work()
        self._spans.setdefault(name, []).append((began, time.monotonic()))

    def steps(self, name: str) -> Seconds:
        starts, ends = self._ends[:-1], self._ends[1:]
        spans = [(ends > began) & (starts < ended) for began, ended in self._spans[name]]
        return (ends - starts)[np.any(spans, axis=0)]

    def compare(self, name: str) -> str:
        usual, steps = self.steps("usual"), self.steps(name)
        seconds = np.median([ended - began for began, ended in self._spans[name]])
        return (
            f"{name} ({seconds:.1f} s): the median step {np.median(steps) / np.median(usual):.2f} "
            f"x its usual {np.median(usual) * 1e3:.1f} ms, the mean "
            f"{steps.mean() / usual.mean():.2f} x; the longest {steps.max() * 1e3:.0f} ms, and "
            f"usually {usual.max() * 1e3:.0f}"
        )


def wait_for(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.05)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@pytest.fixture
def home(tmp_path: Path) -> Iterator[Path]:
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_save_under_load(home: Path, report: Report) -> None:
    with serving(f"shm://save-{os.getpid()}") as (_, url), sw.connect(url, 120) as client:
        with (load := Load(url, fill(client, ROWS))).running():
            for _ in range(3):
                load.during("usual", lambda: time.sleep(3))
                load.during("a save", lambda: client.save(home / "saved"))
        report(load.compare("a save"))


def test_compaction_under_load(home: Path, report: Report) -> None:
    def logs() -> int:
        return len(list(home.glob("log-*")))

    flag = f"--data-dir={home}"
    with (
        serving(f"shm://compaction-{os.getpid()}", flag, "--no-fsync") as (_, url),
        sw.connect(url, 120) as client,
    ):
        with (load := Load(url, fill(client, ROWS))).running():
            wait_for(lambda: logs() == 1)
            load.during("usual", lambda: wait_for(lambda: logs() > 1))
            load.during("a compaction", lambda: wait_for(lambda: logs() == 1))
        report(load.compare("a compaction"))


def test_delta(home: Path, report: Report) -> None:
    shares, random = [], np.random.default_rng(0)
    with serving(f"shm://delta-{os.getpid()}") as (_, url), sw.connect(url, 120) as client:
        table = fill(client, ROWS)
        for _ in range(3):
            full = timed(lambda: client.save(home / "full"))
            touched = scatter(random.choice(ROWS, ROWS // 100, replace=False))
            with table.session() as session:
                session.commit(touched, np.ones((len(touched), CTR.dim), "f"))
            shares.append(timed(lambda: client.save(home / "delta", base=home / "full")) / full)
            for name in ("delta", "full"):
                shutil.rmtree(home / name)
            os.sync()
    report(f"a delta of 1% of the rows: {np.median(shares):.1%} of a full save's {full:.1f} s")


def test_follower_under_load(report: Report) -> None:
    with serving(f"shm://leader-{os.getpid()}") as (_, url), sw.connect(url, 120) as client:
        with (load := Load(url, fill(client, CTR.universe))).running():
            for _ in range(3):
                load.during("usual", lambda: time.sleep(3))
                with (
                    serving(f"{url}-follower", f"--follow={url}") as (_, copy),
                    sw.connect(copy, 120) as reader,
                ):
                    time.sleep(1)
                    load.during("a follower", lambda: time.sleep(3))
                    lag = reader.stats()[0]["following"]["lag_seconds"]
        report(f"{load.compare('a follower')}; it lags by {lag * 1e3:.0f} ms")


def test_follower_of_a_large_table(report: Report) -> None:
    """One rank trains rows from all over 2 GB without a pause."""
    rows, dim, random = 2_000_000, 256, np.random.default_rng(0)
    grads = np.ones((CTR.rows, dim), "f")

    def train_all_over(session: sw.Session) -> None:
        with contextlib.suppress(sw.SessionFailed):
            while True:
                session.commit(random.integers(rows, size=len(grads)), grads)

    with (
        serving(f"shm://large-{os.getpid()}") as (pid, url),
        sw.connect(url, 120) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        table = client.table("items", dim)
        for keys in np.array_split(np.arange(rows), 100):
            table.assign(keys, grads[: len(keys)])
        training, at_rest = pool.submit(train_all_over, table.session()), resident_bytes(pid)
        try:
            wait_for(lambda: table.step > 10)
            began, lags = time.monotonic(), []
            with (
                serving(f"{url}-follower", f"--follow={url}") as (_, copy),
                sw.connect(copy, 120) as reader,
            ):
                ready = time.monotonic() - began
                for _ in range(60):
                    time.sleep(1)
                    lags.append(reader.stats()[0]["following"]["lag_seconds"])
                assert reader.table("items").step > table.step / 2
                extra = resident_bytes(pid, "VmHWM") - at_rest
        finally:
            table.abort()
        training.result()
    first, second = np.max(np.reshape(lags, (2, -1)), axis=1)
    report(
        f"a follower of 2 GB is ready after {ready:.1f} s, and lags by up to {first:.1f} s in the "
        f"next 30 s and {second:.1f} in the 30 after; the leader took {extra >> 20:,} MiB more"
    )


def test_freshness(report: Report) -> None:
    """Each of 100 steps a second changes 256 rows, and a reader polls for one of them."""
    keys, waits = np.arange(256), []
    with serving(f"shm://fresh-{os.getpid()}") as (_, url), sw.connect(url) as client:
        table = client.table("items", 16, optimizer=sw.SGD(1.0), initializer=sw.Zeros())
        with (
            serving(f"{url}-follower", f"--follow={url}") as (_, copy),
            sw.connect(copy) as reader,
            table.session() as session,
        ):
            followed = reader.table("items")
            for step in range(1000):
                time.sleep(0.01)
                session.commit(keys, np.full((256, 16), -1, "f"))
                began = time.perf_counter()
                while followed.pull(0)[0] <= step:
                    time.sleep(0.0001)
                waits.append(time.perf_counter() - began)
    median, p99 = np.percentile(waits, [50, 99]) * 1e3
    report(f"a row is readable on a follower after {median:.1f} ms; p99 {p99:.1f} ms")
