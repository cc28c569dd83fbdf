"""Coroutines on the server's loop, for work that takes many of its turns."""

import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Executor, Future, wait
from typing import Any, TypeVar

from stepwire.server.net._loop import Loop

Result = TypeVar("Result")
_Task = Coroutine[Future[Any], None, Any]


@types.coroutine
def outcome_of(future: Future[Result]) -> Generator[Future[Any], None, Result]:
    yield future
    return future.result()


class Tasks:
    """For the loop's thread. A task awaits only what this module gives."""

    def __init__(self, loop: Loop, threads: Executor) -> None:
        self._loop, self._threads = loop, threads
        self._waiting: dict[_Task, tuple[Future[Any], Future[Any]]] = {}
        self._alarms: set[Future[None]] = set()

    def start(self, task: Coroutine[Any, Any, Result]) -> Future[Result]:
        """It runs at once, until it first waits. The future's callbacks run on the loop."""
        self._resume(task, outcome := Future[Result]())
        return outcome

    async def in_background(self, work: Callable[[], Result]) -> Result:
        return await outcome_of(self._threads.submit(work))

    def alarm(self, seconds: float) -> Future[None]:
        """A future that is done after so long, or at ring()."""
        self._alarms.add(alarm := Future[None]())
        self._loop.call_later(seconds, lambda: self.ring(alarm))
        return alarm

    def ring(self, alarm: Future[None]) -> None:
        if alarm in self._alarms:
            self._alarms.remove(alarm)
            alarm.set_result(None)

    def finish(self) -> None:
        """Once the loop has stopped, this takes every task to its end, with no pauses."""
        while self._waiting:
            while self._alarms:
                self._alarms.pop().set_result(None)
            task, (awaited, _) = next(iter(self._waiting.items()))
            wait([awaited])
            self._resume(task, self._waiting.pop(task)[1])

    def abandon(self) -> None:
        """Ends every task where it waits. None may have work in the background."""
        while self._waiting:
            self._waiting.popitem()[0].close()

    def _resume(self, task: _Task, outcome: Future[Any]) -> None:
        try:
            awaited = task.send(None)
        except StopIteration as end:
            outcome.set_result(end.value)
        except Exception as failure:
            outcome.set_exception(failure)
        else:
            self._waiting[task] = awaited, outcome
            awaited.add_done_callback(
                lambda _: self._loop.post(lambda: self._resume(task, self._waiting.pop(task)[1]))
            )
