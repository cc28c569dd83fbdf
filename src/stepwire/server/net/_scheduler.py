"""What the rest of a server may ask of its loop: to run a task, soon or later, and to stop."""

import contextlib
import logging
import os
import sched
import threading
import time
from collections import deque
from collections.abc import Callable

from stepwire.server.net._connection import ClientConnection
from stepwire.transports._forks import close_in_children

log = logging.getLogger("stepwire")

Task = Callable[[], object]


class Scheduler:
    """Any thread may call post() and stop(). The rest is for the loop's thread.

    The loop calls run_due() whenever the descriptor `bell` is readable, or a timer is due.
    """

    def __init__(self) -> None:
        self.bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.connections: set[ClientConnection] = set()
        """The loop keeps its connections here, so that halt() reaches them."""
        self.is_stopping = False
        self._posted: deque[Task] = deque()
        self._posting = threading.RLock()
        # The default function for delays would give the GIL up after each task.
        self._timers = sched.scheduler(time.monotonic, lambda _: None)
        close_in_children(self)

    def post(self, task: Task) -> None:
        """Has the loop's thread call `task`, unless the loop has stopped."""
        with self._posting:
            if self.bell >= 0:
                self._posted.append(task)
                os.eventfd_write(self.bell, 1)

    def call_later(self, seconds: float, task: Task) -> None:
        if self.bell >= 0:
            self._timers.enter(seconds, 0, run_logging_faults, (task,))
            os.eventfd_write(self.bell, 1)  # The loop must learn when it is next due.

    def stop(self) -> None:
        self.post(self._stop)

    def halt(self) -> None:
        """Stops, and sends nothing more, even for the request in hand."""
        self.is_stopping = True
        self.stop()
        for connection in self.connections:
            connection.cut_off()

    def run_due(self) -> float | None:
        """Returns the seconds until the next timer, if there is one."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.bell)
        while self._posted and not self.is_stopping:
            run_logging_faults(self._posted.popleft())
        return None if self.is_stopping else self._timers.run(blocking=False)

    def close(self) -> None:
        with self._posting:
            self.abandon()
        self._timers = sched.scheduler()

    def abandon(self) -> None:
        self._posted.clear()
        if self.bell >= 0:
            os.close(self.bell)
            self.bell = -1

    def _stop(self) -> None:
        self.is_stopping = True


def run_logging_faults(task: Task) -> None:
    try:
        task()
    except Exception:
        log.exception("a task of the server's loop failed")
