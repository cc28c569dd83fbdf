"""run(), in the driver."""

import contextlib
import dataclasses
import logging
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
from stepwire.spark._retries import Tries
from stepwire.spark._schemes import SCHEMES, Scheme
from stepwire.spark._tracker import HANDLER, RankTracker

log = logging.getLogger("stepwire")

T = TypeVar("T")

_WORLD_MAX = 1024  # No more calls may wait for a server's handlers.
_REFRESH_SECONDS = 0.2
# The ranks have so long to stop by themselves and say why, before Spark kills them.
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
    retries: int = 0,
) -> Results[T]:
    """Calls `fn(batches, client, rank, world)` in `world` tasks at once.

    `server` is a `Server` in the driver, or one URL for each shard; `token` is theirs. Without
    it the tables are in the driver, and last until this returns. `port` is where the driver
    listens for the ranks. The progress bar shows on a terminal, unless `progress` decides.

    After a failure, all the ranks start again, up to `retries` times. `fn` must then go on from
    `batches.resume_step`.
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
    retries = _whole("retries", retries, 0)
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
        tries = Tries(world, _schemes.rows_in_all(scheme, world, total))
        secret = secrets.token_hex()
        own = stack.enter_context(
            sw.Server(listen, token=secret, advertise=host, handlers={HANDLER: tries.handle})
        )
        driver = Access(own.urls, secret, network_seconds)
        servers = servers or Access(own.urls, secret, ask_seconds)
        task = Task(
            fn, df.columns, world, batch_size, epochs, servers, driver, {}, retries > 0, 0, 0
        )
        bar = stack.enter_context(
            tqdm(
                desc="training", unit=" batches", disable=None if progress is None else not progress
            )
        )
        if client is None and retries:
            client = stack.enter_context(servers.connect())
        while True:
            tracker = tries.begin()
            try:
                return _try(task, shares, tracker, bar)
            except _TryFailed as failure:
                failed = failure
            finally:
                if client is not None and tracker.cause() is not None:
                    tries.abort_sessions(client)
            if client is None or task.retry == retries or not failed.may_pass:
                raise _given_up(failed, _outcome(tries, retries)) from failed.__cause__
            step = _resume_step(failed, tries, client)
            log.warning("the run goes on from its step %d, after: %s", step, failed)
            task = dataclasses.replace(task, retry=task.retry + 1, resume_step=step)
            _cluster.wait_for_slots(context, world, slots_timeout)


class _TryFailed(Exception):
    may_pass = True
    """Whether another try could end differently, and nobody has cancelled the job."""


def _try(task: Task, shares: DataFrame, tracker: RankTracker, bar: Any) -> Results[Any]:
    context = shares.sparkSession.sparkContext
    accumulators = {
        name: context.accumulator(zero) for name, zero in dataclasses.asdict(Stats()).items()
    }
    task = dataclasses.replace(task, accumulators=accumulators)

    def show_reports() -> None:
        reports = tracker.reports()
        sums = {name: sum(r.sums.get(name, 0) for r in reports) for name in accumulators}
        bar.total = task.epochs * sum(batch_count(r.rows or 0, task.batch_size) for r in reports)
        _show(bar, Stats(**sums), task.world)

    stage = shares.mapInArrow(task.train, RESULT_SCHEMA, barrier=True)
    rows = _collect(stage, tracker, show_reports)
    results = Results(pickle.loads(row.result) for row in sorted(rows))
    results.stats = Stats(**{name: each.value for name, each in accumulators.items()})
    show_reports()
    _show(bar, results.stats, task.world)
    return results


def _resume_step(failed: _TryFailed, tries: Tries, client: sw.Client) -> int:
    try:
        done = tries.steps_done(client)
    except sw.StepwireError as failure:
        raise _given_up(failed, f"The run cannot be retried: {failure}") from failure
    if len(set(done.values())) > 1 or min(done.values(), default=0) < 0:
        raise _given_up(
            failed,
            f"The run cannot be retried, as its tables have had {done} of its steps; train them in "
            "one client.session(), which keeps them at one step",
        )
    return max(done.values(), default=0)


def _outcome(tries: Tries, retries: int) -> str:
    if not any(tracker.started for tracker in tries.trackers):
        return "No rank had begun to train, so the run can be repeated"
    again = " again" if len(tries.trackers) > 1 else ""
    return (
        f"The run is not retried{again}, and the tables keep the steps that were committed. Load a "
        f"checkpoint, go on from table.step, or {'raise' if retries else 'give'} retries="
    )


def _given_up(failed: _TryFailed, outcome: str) -> sw.SessionFailed:
    return sw.SessionFailed("session_failed", f"{failed}\n{outcome}")


def _whole(name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,}, not {value}")
    return int(value)


def _access(server: sw.Server | str | Iterable[str], token: str | None, timeout: float) -> Access:
    if isinstance(server, sw.Server):  # A server's URLs are all ways into one shard.
        urls = [min(server.urls, key=lambda url: url.startswith("shm:"))]
    else:
        urls = server.split(",") if isinstance(server, str) else list(server)
    if any(str(url).strip().lower().startswith("local:") for url in urls):
        raise ValueError("local:// would give each rank a server of its own; pass no server")
    # Executors do not have the driver's environment.
    if token is None:
        token = os.environ.get("STEPWIRE_TOKEN") or None
    return Access(urls, token, timeout)


def _collect(stage: DataFrame, tracker: RankTracker, refresh: Callable[[], None]) -> list[Any]:
    lost = None
    try:
        with _watched(stage.sparkSession.sparkContext, tracker, refresh):
            rows: list[Any] = stage.collect()
    except BaseException as failure:
        lost = failure if tracker.cause() is None else None
        tracker.stop(f"Spark ended the stage: {_first_lines(failure)}")
        tracker.wait_for_ends(_GRACE_SECONDS)
        if not isinstance(failure, Exception):
            raise
    if (cause := tracker.cause()) is None:
        return rows
    failed = _TryFailed(cause)
    was_cancelled = lost is not None and "SPARK_JOB_CANCELLED" in _first_lines(lost)
    failed.may_pass = not (was_cancelled or tracker.has_wrong_rows)
    raise failed from lost


def _first_lines(failure: BaseException) -> str:
    """Returns the failure's message without the JVM's stack."""
    return str(failure).partition("\n\tat ")[0].strip() or type(failure).__name__


@contextlib.contextmanager
def _watched(context: Any, tracker: RankTracker, refresh: Callable[[], None]) -> Iterator[None]:
    """Keeps the bar moving, and cancels the job if some rank does not stop when it is told to."""
    tag, done = f"stepwire-{secrets.token_hex(8)}", threading.Event()

    def watch() -> None:
        while not done.wait(_REFRESH_SECONDS):
            refresh()
            if (
                tracker.stopped_at is not None
                and time.monotonic() > tracker.stopped_at + _GRACE_SECONDS
            ):
                context.cancelJobsWithTag(tag)

    thread = threading.Thread(target=watch, name="stepwire-spark", daemon=True)
    context.addJobTag(tag)
    thread.start()
    try:
        yield
    except BaseException:
        context.cancelJobsWithTag(tag)  # After Ctrl-C the job may still be running.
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
