"""The opens that wait for a table's session, or for its load, to end."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwire.server.net._connection import ClientConnection
from stepwire.server.net._request import Request
from stepwire.server.net._scheduler import Scheduler
from stepwire.server.shard._served_table import ServedTable
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

_WAITING_OPENS_MAX = 1 << 17  # The largest world can have two for each rank.


@dataclass(eq=False)
class _WaitingOpen:
    connection: ClientConnection
    ticket: int
    table: ServedTable
    try_again: Callable[[], object]
    wake: Callable[["_WaitingOpen"], None]

    def __call__(self) -> None:
        self.wake(self)


class WaitingOpens:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._by_ticket: dict[ClientConnection, dict[int, _WaitingOpen]] = {}
        self._count = 0

    def add(self, request: Request, table: ServedTable, try_again: Callable[[], object]) -> None:
        """Calls `try_again` once, soon after the table's session next changes."""
        waiting = _WaitingOpen(request.connection, request.tag, table, try_again, self._wake)
        self.cancel(waiting.connection, waiting.ticket)
        if self._count >= _WAITING_OPENS_MAX:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"{_WAITING_OPENS_MAX:,} opens are waiting already; `stepwire stats` shows the "
                "sessions that they wait for",
            )
        self._by_ticket.setdefault(waiting.connection, {})[waiting.ticket] = waiting
        self._count += 1
        table.waiting_opens[waiting] = None

    def cancel(self, connection: ClientConnection, ticket: int) -> None:
        if waiting := self._by_ticket.get(connection, {}).pop(ticket, None):
            waiting.table.waiting_opens.pop(waiting, None)
            self._count -= 1

    def cancel_all(self, connection: ClientConnection) -> None:
        for ticket in list(self._by_ticket.get(connection, ())):
            self.cancel(connection, ticket)
        self._by_ticket.pop(connection, None)

    def _wake(self, waiting: _WaitingOpen) -> None:
        def go_on() -> None:
            if self._by_ticket.get(waiting.connection, {}).get(waiting.ticket) is waiting:
                self.cancel(waiting.connection, waiting.ticket)
                waiting.try_again()

        # The open waits for the loop's next round, so that it cannot come between two changes.
        self._scheduler.post(go_on)
