"""Holds tables still while they are read whole. Pulls go on; steps and other changes wait."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import TypeVar

from stepwire.server._loop import Loop
from stepwire.server._request import Reply, Request
from stepwire.server._table import ServedTable
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

_REQUEST_OVERHEAD_BYTES = 1024

Result = TypeVar("Result")


class Holds:
    """For the loop's thread. A hold begins at once, and any number may overlap.

    A load does not wait: it gives the table another store. So take `table.store` and the clock
    when the hold begins; that store stays as it is until the hold ends.
    """

    def __init__(self, loop: Loop, workers: Executor, waiting_bytes_max: int) -> None:
        self._loop, self._workers, self._waiting_bytes_max = loop, workers, waiting_bytes_max
        self._counts: Counter[ServedTable] = Counter()
        self._waiting: dict[ServedTable, deque[Callable[[], object]]] = {}
        self._waiting_bytes = 0

    def read(
        self,
        tables: Sequence[ServedTable],
        work: Callable[[], Result],
        done: Callable[[Future[Result]], object],
    ) -> None:
        """Holds the tables while a worker runs `work`. Then the loop calls `done`, and lets go."""
        tables = list(tables)

        def finish() -> None:
            try:
                done(outcome)
            finally:
                self.release(tables)

        outcome = self._workers.submit(work)
        self.hold(tables)
        outcome.add_done_callback(lambda _: self._loop.post(finish))

    def hold(self, tables: Sequence[ServedTable]) -> None:
        for table in tables:
            table.steps.pause()
            self._counts[table] += 1

    def release(self, tables: Sequence[ServedTable]) -> None:
        for table in tables:
            self._counts[table] -= 1
            table.steps.resume()
            table.settle()
            waiting = self._waiting.get(table)
            while waiting and not self._counts[table]:
                waiting.popleft()()
            if not self._counts[table]:  # Or a dropped table would stay here for ever.
                del self._counts[table]
                self._waiting.pop(table, None)

    def when_free(self, table: ServedTable, task: Callable[[], object]) -> None:
        """Calls `task` now, or in its turn once nothing holds the table."""
        if self._counts[table]:
            self._waiting.setdefault(table, deque()).append(task)
        else:
            task()

    def has_to_wait(self, request: Request, operation: Callable[[Request], Reply]) -> bool:
        """True if the request's table is held. `operation` then answers it later."""
        if not self._counts[request.table]:
            return False
        self.when_free(request.table, self.postponed(request, operation))
        return True

    def postponed(
        self, request: Request, operation: Callable[[Request], Reply]
    ) -> Callable[[], None]:
        """A task that answers the request. Until it has run, the request counts towards a limit."""
        if self._waiting_bytes > self._waiting_bytes_max:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"over {self._waiting_bytes_max:,} bytes of requests wait for a digest or a save; "
                "try again later, or raise the server's limit backlog_bytes",
            )
        size = len(request.body) + _REQUEST_OVERHEAD_BYTES
        self._waiting_bytes += size

        def answer() -> None:
            self._waiting_bytes -= size
            if not request.connection.dropped:  # Its client sends it again.
                request.respond(partial(operation, request))

        return answer
