"""Coroutines on the server's loop, for work that takes many of its turns."""

import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Executor, Future, wait
from typing import Any, TypeVar

from stepwire.server.net._scheduler import Scheduler

Result = TypeVar("Result")
_Task = Coroutine[Future[Any], None, Any]


@types.coroutine
def outcome_of(future: Future[Result]) -> Generator[Future[Any], None, Result]:
    yield future
    return future.result()


class Signal:
    """Wakes the tasks that sleep until it is next emitted."""

    def __init__(self) -> None:
        self.sleepers: dict[Future[None], None] = {}

    def emit(self) -> None:
        for sleeper in self.sleepers:
            _wake(sleeper)


class Tasks:
    """Only the loop's thread uses this. A task awaits only what this module gives."""

    def __init__(self, scheduler: Scheduler, threads: Executor) -> None:
        self._scheduler, self._threads = scheduler, threads
        self._waiting: dict[_Task, tuple[Future[Any], Future[Any]]] = {}
        self._finishing = Signal()

    def start(self, task: Coroutine[Any, Any, Result]) -> Future[Result]:
        """The task runs at once, until it first waits. The future's callbacks run on the loop."""
        self._resume(task, outcome := Future[Result]())
        return outcome

    async def in_background(self, work: Callable[[], Result]) -> Result:
        return await outcome_of(self._threads.submit(work))

    async def sleep(self, seconds: float, until: Signal | None = None) -> None:
        """Returns after so long, or sooner if the signal is emitted."""
        signals, alarm = [self._finishing, *filter(None, [until])], Future[None]()
        self._scheduler.call_later(seconds, lambda: _wake(alarm))
        for signal in signals:
            signal.sleepers[alarm] = None
        try:
            await outcome_of(alarm)
        finally:
            for signal in signals:
                del signal.sleepers[alarm]

    def finish(self) -> None:
        """Once the loop has stopped, this takes every task to its end, with no pauses."""
        while self._waiting:
            self._finishing.emit()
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
                lambda _: self._scheduler.post(
                    lambda: self._resume(task, self._waiting.pop(task)[1])
                )
            )


def _wake(alarm: Future[None]) -> None:
    if not alarm.done():
        alarm.set_result(None)
