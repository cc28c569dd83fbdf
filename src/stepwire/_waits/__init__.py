"""Waits for other threads, which one Ctrl-C ends.

A signal does not wake a thread if another thread gets it, or if it comes just before the wait.
So every wait that may be long comes in slices, and Python sees the signal between two of them.
"""

import math
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from time import monotonic
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_SLICE_SECONDS = 0.1


def next_slice(deadline: float) -> float:
    """The seconds of the next wait, on the way to a deadline of `time.monotonic()`."""
    return min(max(deadline - monotonic(), 0), _SLICE_SECONDS)


def in_slices(attempt: Callable[[float], object], deadline: float = math.inf) -> bool:
    """Calls `attempt` with a timeout until it gives a true value. False at the deadline."""
    while not attempt(next_slice(deadline)):
        if monotonic() >= deadline:
            return False
    return True


def wait_for_any(futures: Collection[Future[Any]], deadline: float = math.inf) -> bool:
    return in_slices(lambda seconds: wait(futures, seconds, FIRST_COMPLETED).done, deadline)


def result_of(future: Future[_Result]) -> _Result:
    wait_for_any([future])
    return future.result()
