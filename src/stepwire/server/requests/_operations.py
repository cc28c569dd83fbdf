"""The table of a server's operations, by op. docs/internals/protocol.md describes each."""

import logging
from collections.abc import Callable

from stepwire.server.net._connection import ClientConnection
from stepwire.server.net._dispatch import ControlOperation
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._context import ServerContext
from stepwire.server.requests._data_requests import data_operations
from stepwire.server.requests._handlers import Handlers
from stepwire.server.requests._repair_requests import RepairRequests
from stepwire.server.requests._session_requests import SessionRequests
from stepwire.server.requests._table_requests import TableRequests
from stepwire.server.requests._transfer_requests import TransferRequests
from stepwire.wire._codes import Op
from stepwire.wire._stats_messages import Stats

log = logging.getLogger("stepwire")

Answers = dict[Op, Callable[[Request], Reply]]


class Operations:
    def __init__(
        self, context: ServerContext, handlers: Handlers, stats: Callable[[], Stats]
    ) -> None:
        tables, repairs = TableRequests(context), RepairRequests(context)
        self.sessions = sessions = SessionRequests(context)
        self._transfers = transfers = TransferRequests(context)
        # A read-only connection has these too. TABLE itself refuses to create a table for one.
        reading: Answers = {
            Op.TABLE: tables.find,
            Op.FIND_TO_DROP: tables.find_to_drop,
            Op.STATUS: tables.status,
            Op.STATS: lambda _: stats(),
            Op.SHARE_AREA: tables.share_area,
            **transfers.reading,
        }
        writing: Answers = {
            Op.DROP: tables.drop,
            Op.ASSIGN: tables.assign,
            Op.DELETE: tables.delete,
            Op.NOTE: tables.note,
            Op.CALL: handlers.call,
            Op.OPEN: sessions.open,
            Op.LEAVE: sessions.leave,
            Op.CONFIRM: sessions.confirm,
            Op.ABORT: sessions.abort,
            Op.FREEZE: repairs.freeze,
            Op.SETTLE: repairs.settle,
            **transfers.writing,
        }
        self.by_op = data_operations(context.catalog)
        for op, answer in (reading | writing).items():
            self.by_op[op] = ControlOperation(answer, op in reading)

    def dropped(self, connection: ClientConnection) -> None:
        log.debug("connection %d has ended", connection.number)
        self.sessions.dropped(connection)
        self._transfers.dropped(connection)
