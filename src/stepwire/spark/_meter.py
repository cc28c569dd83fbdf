"""Counts what a rank does with its client."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stepwire import Client, DenseSession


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

    def watch(self, client: Client, opening: Callable[[str], None]) -> None:
        """Meters the client's sessions, and tells `opening` each one's table beforehand.

        It wraps the objects' own methods, so that they keep their types for other adapters.
        """

        def find(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            table = method(*arguments, **keywords)
            _wrap(table, "session", functools.partial(open_session, table.name))
            return table

        def open_session(table: str, method: Callable[..., Any], *given: Any, **named: Any) -> Any:
            opening(table)
            with self.timing("wait_seconds"):
                session = method(*given, **named)
            for name, clock in _CLOCKS.items():
                if hasattr(session, name):  # A dense one has no prefetch.
                    _wrap(session, name, functools.partial(self.call, clock))
            return session

        _wrap(client, "table", find)
        _wrap(client, "dense", find)

    def call(self, clock: str, method: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if getattr(self._thread, "busy", False):  # One of a session's calls has made another.
            return method(*given, **named)
        self._thread.busy = True
        try:
            with self.timing(clock):
                result = method(*given, **named)
        finally:
            self._thread.busy = False
        if isinstance(result, np.ndarray):
            self.add(pulled_bytes=result.nbytes)
        elif clock == "commit_seconds":
            self.add(committed_bytes=4 * math.prod(np.shape(_gradients(method, given, named))))
        return _Pending(result, self) if hasattr(result, "wait") else result


def _gradients(method: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    name, place = ("grad", 0) if isinstance(method.__self__, DenseSession) else ("grads", 1)
    return named[name] if name in named else given[place]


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
