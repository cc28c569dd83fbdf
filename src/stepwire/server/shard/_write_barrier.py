"""Keeps tables still for a while. Pulls go on; steps and other changes wait."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial

from stepwire.server.net._request import Reply, Request
from stepwire.server.shard._served_table import ServedTable
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

_REQUEST_OVERHEAD_BYTES = 1024


class WriteBarrier:
    """For the loop's thread. Blocking a table takes effect at once, and blocks may overlap."""

    def __init__(self, waiting_bytes_max: int) -> None:
        self._waiting_bytes_max = waiting_bytes_max
        self._counts: Counter[ServedTable] = Counter()
        self._waiting: dict[ServedTable, deque[Callable[[], object]]] = {}
        self._waiting_bytes = 0

    def block(self, tables: Sequence[ServedTable]) -> None:
        for table in tables:
            table.steps.pause()
            self._counts[table] += 1

    def unblock(self, tables: Sequence[ServedTable]) -> None:
        for table in tables:
            self._counts[table] -= 1
            lead = table.lead  # A step that fails now ends the session.
            table.steps.resume()
            lead.send_ready_replies()
            waiting = self._waiting.get(table)
            while waiting and not self._counts[table]:
                waiting.popleft()()
            if not self._counts[table]:  # Or a dropped table would stay here for ever.
                del self._counts[table]
                self._waiting.pop(table, None)

    def has_to_wait(
        self,
        request: Request,
        operation: Callable[[Request], Reply],
        tables: Sequence[ServedTable] | None = None,
    ) -> bool:
        """True if a table, by default the request's, is blocked. `operation` then answers later."""
        for table in [request.table] if tables is None else tables:
            if self._counts[table]:
                self._waiting.setdefault(table, deque()).append(self._postponed(request, operation))
                return True
        return False

    def _postponed(
        self, request: Request, operation: Callable[[Request], Reply]
    ) -> Callable[[], None]:
        """A task that answers the request. Until it has run, the request counts towards a limit."""
        if self._waiting_bytes > self._waiting_bytes_max:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"over {self._waiting_bytes_max:,} bytes of requests wait for a save or a load; "
                "try again later, or raise the server's limit backlog_bytes",
            )
        size = len(request.body) + _REQUEST_OVERHEAD_BYTES
        self._waiting_bytes += size

        def answer() -> None:
            self._waiting_bytes -= size
            if not request.connection.dropped:  # Its client sends it again.
                request.respond(partial(operation, request))

        return answer
