"""Waiting for conditions, threads and errors."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import pytest

import stepwire as sw
from stepwire.testing._settings import PATIENCE


@contextlib.contextmanager
def raises(code: str, match: str | None = None) -> Iterator[pytest.ExceptionInfo[sw.StepwireError]]:
    with pytest.raises(sw.StepwireError, match=match) as caught:
        yield caught
    assert caught.value.code == code, caught.value


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def in_thread(function: Callable[..., Any], *arguments: object) -> Future[Any]:
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as failure:
            future.set_exception(failure)

    threading.Thread(target=run, daemon=True).start()
    return future
