"""run(), in the driver."""

import contextlib
import dataclasses
import numbers
import os
import pickle
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from pyspark.sql import DataFrame
from tqdm import tqdm

import stepwire as sw
from stepwire.spark import _cluster, _schemes
from stepwire.spark._batches import Batches, batch_count
from stepwire.spark._meter import Stats
from stepwire.spark._rank import RESULT_SCHEMA, Access, Task
from stepwire.spark._roll import HANDLER, Roll
from stepwire.spark._schemes import SCHEMES, Scheme

T = TypeVar("T")

_WORLD_MAX = 1024  # As many calls as may wait for a server's handlers.
_REFRESH_SECONDS = 0.2
# For the ranks to stop by themselves, and say why. Then Spark kills them.
_GRACE_SECONDS = 3.0


class Results(list[T]):
    """What each rank returned, by rank."""

    stats: Stats


def run(
    df: DataFrame,
    fn: Callable[[Batches, sw.Client, int, int], T],
    server: sw.Server | str | Iterable[str] | None = None,
    *,
    world: int,
    batch_size: int = 256,
    epochs: int = 1,
    scheme: Scheme = "disjoint_contiguous",
    seed: int = 0,
    token: str | None = None,
    port: int = 0,
    slots_timeout: float = 15.0,
    progress: bool | None = None,
) -> Results[T]:
    """Calls `fn(batches, client, rank, world)` in `world` tasks at once, and never twice.

    `server` is a `Server` in the driver, or one URL for each shard; `token` is theirs. Without
    it the tables are in the driver, and last until this returns. `port` is where the driver
    listens for the ranks. The progress bar shows on a terminal, unless `progress` decides.
    """
    if not isinstance(df, DataFrame):
        raise TypeError(f"df must be a Spark DataFrame, not {type(df).__name__}")
    if not callable(fn):
        raise TypeError(f"fn must be a function of (batches, client, rank, world), not {fn!r}")
    if scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    world = _whole("world", world, 1, _WORLD_MAX)
    batch_size = _whole("batch_size", batch_size, 1)
    epochs, seed = _whole("epochs", epochs, 1), _whole("seed", seed, 0)
    if not isinstance(slots_timeout, numbers.Real) or not float(slots_timeout) >= 0:
        raise ValueError(f"slots_timeout must be 0 or more seconds, not {slots_timeout!r}")
    context = df.sparkSession.sparkContext
    ask_seconds, network_seconds = _cluster.timeouts(conf := context.getConf())
    listen, host = _cluster.driver_address(conf, _whole("port", port, 0, 65_535))
    servers = None if server is None else _access(server, token, ask_seconds)
    _cluster.wait_for_slots(context, world, slots_timeout)

    with contextlib.ExitStack() as stack:
        # A wrong URL or token shows here, before any work is done.
        client = stack.enter_context(servers.connect()) if servers else None
        # mapInArrow trips over a name that has a dot, or that two columns share.
        plain = df.toDF(*(f"column{place}" for place in range(len(df.columns))))
        shares, total = stack.enter_context(_schemes.dealt(plain, scheme, world, seed))
        roll, secret = Roll(world, _schemes.rows_in_all(scheme, world, total)), secrets.token_hex()
        own = stack.enter_context(
            sw.Server(listen, token=secret, advertise=host, handlers={HANDLER: roll.handle})
        )
        accumulators = {
            name: context.accumulator(zero) for name, zero in dataclasses.asdict(Stats()).items()
        }
        driver = Access(own.urls, secret, network_seconds)
        servers = servers or Access(own.urls, secret, ask_seconds)
        task = Task(fn, df.columns, world, batch_size, epochs, servers, driver, accumulators)
        stage = shares.mapInArrow(task.train, RESULT_SCHEMA, barrier=True)
        bar = stack.enter_context(
            tqdm(
                desc="training", unit=" batches", disable=None if progress is None else not progress
            )
        )

        def show_reports() -> None:
            reports = roll.reports()
            sums = {name: sum(r.sums.get(name, 0) for r in reports) for name in accumulators}
            bar.total = epochs * sum(batch_count(r.rows or 0, batch_size) for r in reports)
            _show(bar, Stats(**sums), world)

        try:
            rows = _collect(stage, roll, show_reports)
        finally:
            if client is not None and roll.cause() is not None:
                _abort_sessions(client, roll)
        results: Results[T] = Results(pickle.loads(row.result) for row in sorted(rows))
        results.stats = Stats(**{name: each.value for name, each in accumulators.items()})
        show_reports()
        _show(bar, results.stats, world)
        return results


def _whole(name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,}, not {value}")
    return int(value)


def _access(server: sw.Server | str | Iterable[str], token: str | None, timeout: float) -> Access:
    if isinstance(server, sw.Server):  # Its URLs are ways into one shard.
        urls = [min(server.urls, key=lambda url: url.startswith("shm:"))]
    else:
        urls = server.split(",") if isinstance(server, str) else list(server)
    if any(str(url).strip().lower().startswith("local:") for url in urls):
        raise ValueError("local:// would give each rank a server of its own; pass no server")
    # Executors do not have the driver's environment.
    if token is None:
        token = os.environ.get("STEPWIRE_TOKEN") or None
    return Access(urls, token, timeout)


def _collect(stage: DataFrame, roll: Roll, refresh: Callable[[], None]) -> list[Any]:
    lost = None
    try:
        with _watched(stage.sparkSession.sparkContext, roll, refresh):
            rows: list[Any] = stage.collect()
    except BaseException as failure:
        lost = failure if roll.cause() is None else None
        roll.stop(f"Spark ended the stage: {_first_lines(failure)}")
        roll.wait_for_ends(_GRACE_SECONDS)
        if not isinstance(failure, Exception):
            raise
    if (cause := roll.cause()) is None:
        return rows
    outcome = (
        "The run is not retried, as the tables keep the steps that were committed, and would be "
        "trained twice on the same rows. Load a checkpoint, or go on from table.step"
        if roll.started
        else "No rank had begun to train, so the run can be repeated"
    )
    raise sw.SessionFailed("session_failed", f"{cause}\n{outcome}") from lost


def _first_lines(failure: BaseException) -> str:
    """Without the JVM's stack."""
    return str(failure).partition("\n\tat ")[0].strip() or type(failure).__name__


@contextlib.contextmanager
def _watched(context: Any, roll: Roll, refresh: Callable[[], None]) -> Iterator[None]:
    """Keeps the bar moving, and cancels the job if some rank does not stop when it is told to."""
    tag, done = f"stepwire-{secrets.token_hex(8)}", threading.Event()

    def watch() -> None:
        while not done.wait(_REFRESH_SECONDS):
            refresh()
            if roll.stopped_at is not None and time.monotonic() > roll.stopped_at + _GRACE_SECONDS:
                context.cancelJobsWithTag(tag)

    thread = threading.Thread(target=watch, name="stepwire-spark", daemon=True)
    context.addJobTag(tag)
    thread.start()
    try:
        yield
    except BaseException:
        context.cancelJobsWithTag(tag)  # After Ctrl-C it may still be running.
        raise
    finally:
        done.set()
        thread.join()
        context.removeJobTag(tag)


def _show(bar: Any, stats: Stats, world: int) -> None:
    bar.n = int(stats.batches)
    moved = tqdm.format_sizeof(stats.pulled_bytes + stats.committed_bytes, "B")
    bar.set_postfix_str(
        f"epochs {stats.epochs / world:.3g}, {moved}, pull {stats.pull_seconds:.1f}s, "
        f"commit {stats.commit_seconds:.1f}s, wait {stats.wait_seconds:.1f}s"
    )


def _abort_sessions(client: sw.Client, roll: Roll) -> None:
    """Or the next run would join them, and complete a step that has this run's gradients."""
    with contextlib.suppress(sw.StepwireError):  # A server that is gone has no sessions.
        for name in {name for report in roll.reports() for name in report.tables}:
            client.table(name).abort()
