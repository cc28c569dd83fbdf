"""Work that a client has accepted and not done. Its close, or the program's end, finishes that."""

import atexit
import concurrent.futures.thread  # noqa: F401
import enum
import logging
import os
import sys
import threading
from collections.abc import Callable

from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._exit_status import fail_on_exit

log = logging.getLogger("stepwire")

# An exception on its way up waits so long for a session's steps. A restart sends the rest.
_COURTESY_SECONDS = 1.0


class Leaving(enum.Enum):
    CLEANLY = enum.auto()
    BY_EXCEPTION = enum.auto()
    BEFORE_OTHER_THREADS = enum.auto()  # The main thread has ended, and others may still train.

    @classmethod
    def by(cls, cause: BaseException | None) -> "Leaving":
        """`sys.exit(0)` is no failure, so an error of ours must take its place."""
        is_clean = cause is None or (isinstance(cause, SystemExit) and cause.code in (None, 0))
        return cls.CLEANLY if is_clean else cls.BY_EXCEPTION

    def patience(self, timeout: float) -> float:
        return min(timeout, _COURTESY_SECONDS) if self is Leaving.BY_EXCEPTION else timeout


Finish = Callable[[Leaving], object]
"""Does the work, or raises a failure that the program has not seen yet."""

# Each has its cluster's id. The references are strong, since the program may have dropped its own.
_owners: dict[Finish, int] = {}
# These come after all other work, and only if the program is leaving with nothing amiss.
_closers: dict[Finish, int] = {}


def add(cluster: Cluster, finish: Finish) -> None:
    _owners[finish] = cluster.id


def add_closer(cluster: Cluster, close: Finish) -> None:
    _closers[close] = cluster.id


def discard(finish: Finish) -> None:
    _owners.pop(finish, None)
    _closers.pop(finish, None)


def finish_client(cluster: Cluster, cause: BaseException | None) -> None:
    """Raises the first failure, with the others as notes. `cause` is on its way up already."""
    leaving = Leaving.by(cause)
    try:
        failures = _finish(cluster.id, leaving)
    finally:
        for finish in _of(_owners | _closers, cluster.id):
            discard(finish)
    report(failures, cause)


def report(failures: list[Exception], cause: BaseException | None) -> None:
    """Raises the first failure, unless that would hide `cause`."""
    if cause is not None and Leaving.by(cause) is Leaving.BY_EXCEPTION:
        for failure in failures:
            # A note alone is not enough, since the program may catch its exception.
            log.error("work was lost while leaving by %s: %s", type(cause).__name__, failure)
            cause.add_note(f"stepwire also lost work: {failure}")
    elif failures:
        for failure in failures[1:]:
            failures[0].add_note(f"stepwire also lost work: {failure}")
        raise failures[0]


def _of(work: dict[Finish, int], cluster: int | None) -> list[Finish]:
    return [finish for finish, owner in work.copy().items() if cluster in (owner, None)]


def _finish(cluster: int | None, leaving: Leaving) -> list[Exception]:
    failures = _run(_of(_owners, cluster), leaving)
    # A close() in a `finally` block is not told of the exception that is on its way up.
    if failures or {leaving, Leaving.by(sys.exception())} != {Leaving.CLEANLY}:
        return failures
    return _run(_of(_closers, cluster), leaving)


def _run(work: list[Finish], leaving: Leaving) -> list[Exception]:
    failures = []
    for finish in work:
        try:
            finish(leaving)
        except Exception as failure:
            discard(finish)
            failures.append(failure)
    return failures


def _finish_program(has_other_threads: bool = False) -> list[Exception]:
    leaving = Leaving.BEFORE_OTHER_THREADS if has_other_threads else Leaving.CLEANLY
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):  # An exception was not caught.
        leaving = Leaving.BY_EXCEPTION
    failures = _finish(None, leaving)
    if failures:
        fail_on_exit()
    for failure in failures:  # Like an uncaught exception, this must show with no logging set up.
        print(f"stepwire: work was lost as the program ended: {failure}", file=sys.stderr)
    return failures


def _after_main_thread() -> None:
    # The latest hook runs first, so this one follows the other threads and precedes servers' stops.
    atexit.register(_finish_program)
    others = {each for each in threading.enumerate() if not each.daemon}
    failures = _finish_program(bool(others - {threading.current_thread()}))
    # A forked worker of multiprocessing runs no exit hook, and only an exception fails it.
    processes = sys.modules.get("multiprocessing")
    if failures and processes and processes.parent_process():
        raise failures[0]


# Sends may need new threads, and saves need thread pools. This hook runs before the one with which
# the pools' module, imported above, has them refuse new work. A hook of atexit comes too late.
threading._register_atexit(_after_main_thread)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_owners.clear)
os.register_at_fork(after_in_child=_closers.clear)
