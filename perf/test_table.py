"""The table's memory and worst step as it grows, and what patterned keys cost."""

import time
from collections.abc import Iterator

import numpy as np
import pytest
from numpy.typing import NDArray

import stepwire as sw
from perf.harness import Report, resident_bytes, serving
from stepwire.cli._workloads import scatter

DIM, STEP_ROWS = 16, 50_000
GRADS = np.ones((STEP_ROWS, DIM), np.float32)
Keys = NDArray[np.uint64]


class Served:
    def __init__(self, pid: int, client: sw.Client) -> None:
        self.pid, self.client = pid, client
        with client.table("warm-up", DIM).session() as session:  # Fills the rings and the pools.
            session.commit(np.zeros(STEP_ROWS, np.int64), GRADS)
        self._before = resident_bytes(pid)

    def memory(self, field: str = "VmRSS") -> int:
        """The server process's resident bytes, beyond what it had with no rows."""
        return resident_bytes(self.pid, field) - self._before


@pytest.fixture
def served() -> Iterator[Served]:
    with serving("shm://table-bench") as (pid, url), sw.connect(url) as client:
        yield Served(pid, client)


def timed_commit(session: sw.Session, keys: Keys) -> float:
    start = time.perf_counter()
    session.commit(keys, GRADS)
    return time.perf_counter() - start


def new_keys(step: int) -> Keys:
    return scatter(np.arange(step * STEP_ROWS, (step + 1) * STEP_ROWS))


def test_growth(served: Served, report: Report) -> None:
    table, times, overheads = served.client.table("items", DIM), [], []
    with table.session() as session:
        for step in range(400):
            times.append(timed_commit(session, new_keys(step)))
            overheads.append(served.memory() / ((step + 1) * STEP_ROWS) - 4 * DIM)
    assert len(table) == 20_000_000
    peak, median = served.memory("VmHWM") / served.memory(), np.median(times)
    report(
        f"growth to 20M rows: {overheads[-1]:.1f} bytes a row beyond the weights (at most "
        f"{max(overheads[40:]):.1f} from 2M on), peak {peak:.2f} x the final size, median step "
        f"{median * 1e3:.1f} ms, slowest {max(times) / median:.1f} x that"
    )


def test_endless_stream(served: Served, report: Report) -> None:
    table, sizes = served.client.table("items", DIM, evict_after=40), {}
    with table.session() as session:
        for step in range(1, 801):
            session.commit(new_keys(step), GRADS)
            if step % 200 == 0:
                sizes[f"{step * STEP_ROWS // 10**6}M keys"] = f"{served.memory() >> 20} MiB"
    assert len(table) == 2_000_000
    report(f"new keys without end, 2M rows alive: {sizes}")


@pytest.mark.parametrize("evict_after", [None, 40])
def test_new_keys(served: Served, report: Report, evict_after: int | None) -> None:
    """A step is a pull and a commit. Both tables have 2 million rows or more, and take turns."""
    out, times = np.empty_like(GRADS), np.empty((160, 2))
    tables = [served.client.table(name, DIM, evict_after=evict_after) for name in ("new", "old")]
    with tables[0].session() as new, tables[1].session() as old:
        for step in range(len(times)):
            for turn, session, keys in ((0, new, new_keys(step)), (1, old, new_keys(step % 40))):
                keys = np.random.default_rng(step).permutation(keys)
                start = time.perf_counter()
                session.pull(keys, out)
                session.commit(keys, GRADS)
                times[step, turn] = time.perf_counter() - start
    assert [len(each) for each in tables] == [(evict_after or 160) * STEP_ROWS, 40 * STEP_ROWS]
    of_new, of_old = np.median(times[80:], axis=0) * 1e3
    report(
        f"evict_after={evict_after}: a step of new keys takes {of_new:.2f} ms, which is "
        f"{of_new / of_old:.1f} x one of old keys"
    )


def test_patterned_keys(report: Report) -> None:
    random = np.random.default_rng(0).integers(2**64, size=60 * STEP_ROWS, dtype=np.uint64)
    counting = np.arange(len(random), dtype=np.uint64)
    patterns = {
        "random": random,
        "sequential": counting,
        "x 2^32": counting << 32,
        "x 5": counting * 5,
    }
    times: dict[str, list[float]] = {name: [] for name in patterns}
    with sw.connect(["local://"] * 5) as client:
        sessions = {name: client.table(name, DIM).session() for name in patterns}
        for step in [*range(60)] * 2:  # First as new keys, then as known ones.
            for name, keys in patterns.items():
                times[name].append(timed_commit(sessions[name], keys.reshape(60, -1)[step]))
        assert {len(client.table(name)) for name in patterns} == {len(random)}
    ratios = {
        name: f"{np.median(np.divide(times[name], times['random'])):.2f}" for name in patterns
    }
    report(f"a step on 5 shards, as a multiple of one with random keys: {ratios}")
