"""The public calls and commands that no other benchmark times, on small and large inputs."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pytest
import torch
import xxhash
from torch import nn

import stepwire as sw
from perf.harness import Report, serving
from perf.test_scaling import medians
from stepwire.cli._workloads import WORKLOADS, scatter
from stepwire.torch import distribute

DIM = 16


@pytest.fixture
def url() -> Iterator[str]:
    with serving("shm://calls-bench") as (_, listening):
        yield listening


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def calls(client: sw.Client, url: str, rows: int, folder: Path) -> dict[str, Callable[[], object]]:
    """The calls run in this order, and leave the server empty."""
    keys, values = scatter(np.arange(rows)), np.ones((rows, DIM), np.float32)
    listed, doubles, table = keys.tolist(), values.astype(float), client.table("t", DIM)
    saved, exported = folder / "saved", folder / "rows.safetensors"

    def command(*words: object) -> Callable[[], object]:
        line = [sys.executable, "-m", "stepwire", *map(str, words)]
        return partial(subprocess.run, line, check=True, capture_output=True)

    def step(table: Any, *arguments: Any) -> None:
        with table.session() as session:
            session.commit(*arguments)

    return {
        "connect and close": lambda: sw.connect(url).close(),
        "table": partial(client.table, "t"),
        "assign, new": partial(table.assign, keys, values),
        "assign, old": partial(table.assign, keys, values),
        "pull": partial(table.pull, keys),
        "pull of a list": partial(table.pull, listed),
        "open, commit and close": partial(step, table, keys, values),
        "the same in float64": partial(step, table, keys, doubles),
        "len": partial(len, table),
        "version": lambda: table.version,
        "stats": client.stats,
        "digest": table.digest,
        "batches": lambda: sum(1 for _ in table.batches()),
        "save": partial(client.save, saved),
        "load": partial(client.load, saved),
        "stepwire stats": command("stats", url),
        "stepwire doctor": command("doctor", url),
        "stepwire inspect": command("inspect", saved),
        "stepwire export": command("export", "t", exported, f"--checkpoint={saved}"),
        "alter": partial(table.alter, optimizer=sw.Adagrad(0.1)),
        "delete": partial(table.delete, keys),
        "drop": partial(client.drop, "t"),
        "dense": partial(client.dense, "d", values),
        "dense.pull": lambda: client.dense("d").pull(),
        "a dense step": lambda: step(client.dense("d"), values),
        "drop of a dense": partial(client.drop, "d"),
    }


@pytest.mark.timeout(600)
def test_calls(url: str, tmp_path: Path, report: Report) -> None:
    times: dict[str, list[float]] = {}
    with sw.connect(url) as client:
        for turn, rows in enumerate([10, 1_000_000] * 3):
            (folder := tmp_path / str(turn)).mkdir()
            for name, call in calls(client, url, rows, folder).items():
                times.setdefault(name, []).append(seconds(call) * 1e3)
    for name, each in times.items():
        small, large = np.median(np.reshape(each, (-1, 2)), axis=0)
        report(f"{name}: {small:,.2f} ms for 10 rows, {large:,.1f} ms for a million")


@pytest.mark.parametrize("pattern", ["item_{}", "商品{}", "https://example.com/some/long/path/{}"])
def test_string_keys(report: Report, pattern: str) -> None:
    words = [pattern.format(n) for n in range(1_000_000)]
    forms = {"list": words, "numpy": np.array(words), "Arrow": pa.array(words)}
    forms["StringDType"] = np.array(words, "T")

    def loop(_: int) -> Any:
        return np.array([xxhash.xxh3_64_intdigest(word.encode()) for word in words], np.uint64)

    assert all((sw.as_keys(form) == loop(0)).all() for form in forms.values())
    ours = [partial(lambda form, _: sw.as_keys(form), form) for form in forms.values()]
    plain, *times = medians(loop, *ours, count=1, rounds=4)
    ratios = ", ".join(
        f"{name} {plain / each:.1f}" for name, each in zip(forms, times, strict=True)
    )
    report(f"as_keys on {pattern!r}, against a loop over xxhash: {ratios} x")


@pytest.mark.parametrize("name", ["ctr", "tiny"])
def test_modes(url: str, report: Report, name: str) -> None:
    """One rank's mean step, since the modes do some of their work only now and then."""
    workload = WORKLOADS[name]
    batches, grads = [scatter(each) for each in workload.batches(0)], workload.grads(0)

    def train(session: sw.Session, _: int) -> None:
        for step in range(100):
            session.pull(keys := batches[step % len(batches)])
            session.commit(keys, grads)
        session.flush()

    modes: list[Any] = [sw.Sync(), sw.Async(), sw.HalfAsync(1), sw.Geo()]
    with sw.connect(url) as client:
        sessions = [client.table(repr(mode), DIM).session(mode=mode) for mode in modes]
        times = medians(*[partial(train, each) for each in sessions], count=1)
    ratios = [f"{type(m).__name__} {t / times[0]:.2f}" for m, t in zip(modes, times, strict=True)]
    report(f"{name}: Sync takes {times[0] * 1e4:,.0f} us a step; as multiples, {', '.join(ratios)}")


@pytest.mark.parametrize("width", [64, 1024])
def test_dense_on_server(url: str, report: Report, width: int) -> None:
    torch.set_num_threads(1)
    ids = torch.randint(100_000, (128, 26))

    def trainer(client: sw.Client, is_on_server: bool) -> Callable[[int], None]:
        layers = [
            nn.Linear(26 * DIM, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.Linear(width, 1),
        ]
        model: nn.Module = nn.Sequential(nn.Embedding(100_000, DIM), nn.Flatten(), *layers)
        local = torch.optim.Adagrad(model.parameters(), 0.01)
        model, optimizer = distribute(
            model, local, client, prefix=f"{is_on_server}.", dense_on_server=is_on_server
        )

        def step(_: int) -> None:
            optimizer.zero_grad()
            model(ids).square().mean().backward()
            optimizer.step()

        return step

    with sw.connect(url) as client:
        here, there = medians(trainer(client, False), trainer(client, True))
    report(
        f"dense_on_server, {width} wide: {there * 1e3:.2f} ms, {there / here:.2f} x local layers"
    )
