"""The opens that wait for a table's session, or for its load, to end."""

from collections.abc import Callable

from stepwire.server.net._connection import ClientConnection
from stepwire.server.net._request import Request
from stepwire.server.net._scheduler import Scheduler
from stepwire.server.shard._served_table import ServedTable
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

_WAITING_OPENS_MAX = 1 << 17  # Two for each rank of the largest world.


class WaitingOpens:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._by_ticket: dict[
            ClientConnection, dict[int, tuple[ServedTable, Callable[[], None]]]
        ] = {}
        self._count = 0

    def add(self, request: Request, table: ServedTable, try_again: Callable[[], object]) -> None:
        """Calls `try_again` once, soon after the table's session next changes."""
        connection, ticket = request.connection, request.tag

        def wake() -> None:
            # The open waits for the loop's next round, so that it cannot come between two changes.
            self._scheduler.post(go_on)

        def go_on() -> None:
            if self._by_ticket.get(connection, {}).get(ticket) == (table, wake):
                self.cancel(connection, ticket)
                try_again()

        self.cancel(connection, ticket)
        if self._count >= _WAITING_OPENS_MAX:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"{_WAITING_OPENS_MAX:,} opens are waiting already; `stepwire stats` shows the "
                "sessions that they wait for",
            )
        self._by_ticket.setdefault(connection, {})[ticket] = table, wake
        self._count += 1
        table.waiting_opens[wake] = None

    def cancel(self, connection: ClientConnection, ticket: int) -> None:
        if waiting := self._by_ticket.get(connection, {}).pop(ticket, None):
            table, wake = waiting
            table.waiting_opens.pop(wake, None)
            self._count -= 1

    def cancel_all(self, connection: ClientConnection) -> None:
        for ticket in list(self._by_ticket.get(connection, ())):
            self.cancel(connection, ticket)
        self._by_ticket.pop(connection, None)
