"""Counts what a rank does with its client."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from stepwire import Client, DenseSession, ModelSession


@dataclasses.dataclass(frozen=True)
class Stats:
    """Sums over the ranks. The bytes are those of rows and gradients, as float32."""

    batches: int = 0
    epochs: int = 0
    rows: int = 0
    pulled_bytes: int = 0
    committed_bytes: int = 0
    pull_seconds: float = 0.0
    commit_seconds: float = 0.0
    wait_seconds: float = 0.0


# What each of a session's calls counts as.
_CLOCKS = {
    "pull": "pull_seconds",
    "prefetch": "pull_seconds",
    "commit": "commit_seconds",
    "submit": "commit_seconds",
    "flush": "wait_seconds",
    "close": "wait_seconds",
}


class SessionWatcher(Protocol):
    def opening(self, tables: list[str], mode: object) -> None: ...

    def opened(self, tables: list[str], step: int) -> None: ...


class Meter:
    def __init__(self) -> None:
        self._sums = dataclasses.asdict(Stats())
        self._lock = threading.Lock()
        self._thread = threading.local()

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._sums[name] += amount

    def sums(self) -> dict[str, Any]:
        with self._lock:
            return dict(self._sums)

    @contextlib.contextmanager
    def timing(self, clock: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(**{clock: time.perf_counter() - start})

    def watch(
        self, client: Client, watcher: SessionWatcher, job: Callable[[object], str | None]
    ) -> None:
        """Meters the client's sessions, and tells the watcher of each before it can take a step.

        `job` gives the job of a session that names none, by its mode. The objects' own methods are
        wrapped, so that they keep their types for other adapters.
        """

        def find(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            table = method(*arguments, **keywords)
            _wrap(table, "session", functools.partial(open_session, [table.name]))
            return table

        def open_model(method: Callable[..., Any], tables: Any, *given: Any, **named: Any) -> Any:
            tables = list(tables) if isinstance(tables, Iterator) else tables
            listed = tables if isinstance(tables, Iterable) else ()
            names = [each.name for each in listed if hasattr(each, "name")]
            return open_session(names, method, tables, *given, **named)

        def open_session(
            names: list[str], method: Callable[..., Any], *given: Any, **named: Any
        ) -> Any:
            watcher.opening(names, named.get("mode"))
            if named.get("job") is None:
                named["job"] = job(named.get("mode"))
            with self.timing("wait_seconds"):
                session = method(*given, **named)
            watcher.opened(names, session.step)
            for name, clock in _CLOCKS.items():
                if hasattr(session, name):  # A dense session has no prefetch.
                    _wrap(session, name, functools.partial(self.call, clock))
            return session

        _wrap(client, "table", find)
        _wrap(client, "dense", find)
        _wrap(client, "session", open_model)

    def call(self, clock: str, method: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if getattr(self._thread, "busy", False):  # One of a session's calls has made another.
            return method(*given, **named)
        self._thread.busy = True
        try:
            with self.timing(clock):
                result = method(*given, **named)
        finally:
            self._thread.busy = False
        if isinstance(result, np.ndarray | dict):
            pulled = result.values() if isinstance(result, dict) else [result]
            self.add(pulled_bytes=sum(rows.nbytes for rows in pulled))
        elif clock == "commit_seconds":
            self.add(committed_bytes=4 * sum(map(_size, _gradients(method, given, named))))
        return _Pending(result, self) if hasattr(result, "wait") else result


def _gradients(method: Any, given: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
    if isinstance(method.__self__, ModelSession):
        batches: Mapping[str, Any] = named["batches"] if "batches" in named else given[0]
        return [each[1] if _has_keys(each) else each for each in batches.values()]
    name, place = ("grad", 0) if isinstance(method.__self__, DenseSession) else ("grads", 1)
    return [named[name] if name in named else given[place]]


def _has_keys(batch: Any) -> bool:
    """Whether the batch is keys and their gradients, and not a dense gradient in a list."""
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    return is_pair and np.shape(batch[0]) != np.shape(batch[1])


def _size(gradients: Any) -> int:
    return math.prod(np.shape(gradients))


def _wrap(target: object, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(target, name, functools.partial(wrapper, getattr(target, name)))


class _Pending:
    """Stands for a pending step or pull, which has no room for a wrapped method."""

    def __init__(self, pending: Any, meter: Meter) -> None:
        self._pending, self._meter = pending, meter

    def wait(self, timeout: float | None = None) -> Any:
        return self._meter.call("wait_seconds", self._pending.wait, timeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pending, name)
