"""Keeps tables still for a while. Pulls go on; steps and other changes wait."""

from collections import Counter, deque
from collections.abc import Callable, Sequence

from stepwire.server.net._request import Reply, Request
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._shard import Shard
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

_REQUEST_OVERHEAD_BYTES = 1024


class WriteBarrier:
    """Blocking a table takes effect at once, and blocks may overlap."""

    def __init__(self, shard: Shard, waiting_bytes_max: int) -> None:
        self._shard, self._waiting_bytes_max = shard, waiting_bytes_max
        self._counts: Counter[ServedTable] = Counter()
        self._waiting: dict[ServedTable, deque[Callable[[], object]]] = {}
        self._waiting_bytes = 0

    def block(self, tables: Sequence[ServedTable]) -> None:
        for table in tables:
            self._shard.pause(table)
            self._counts[table] += 1

    def unblock(self, tables: Sequence[ServedTable]) -> None:
        for table in tables:
            self._counts[table] -= 1
            self._shard.resume(table)
            waiting = self._waiting.get(table)
            while waiting and not self._counts[table]:
                waiting.popleft()()
            if not self._counts[table]:  # A dropped table must not stay here for ever.
                del self._counts[table]
                self._waiting.pop(table, None)

    def has_to_wait(
        self, request: Request, operation: Callable[[Request], Reply], tables: Sequence[ServedTable]
    ) -> bool:
        """True if one of the tables is blocked. `operation` then answers the request later."""
        for table in tables:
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
            if not request.connection.dropped:  # Otherwise its client sends the request again.
                request.respond(operation, request)

        return answer
