"""The operations off the data path. They run on the loop's thread, as ordinary Python."""

import logging
import secrets
from collections.abc import Callable

from stepwire.server._catalog import Catalog
from stepwire.server._connection import Connection
from stepwire.server._contents import Contents, native_store
from stepwire.server._handlers import Handlers
from stepwire.server._request import Reply, Request
from stepwire.server._stats import take_stats
from stepwire.server._table import ServedTable
from stepwire.server._transfers import Transfers
from stepwire.server._waiting_opens import WaitingOpens
from stepwire.store._native import NativeStore
from stepwire.wire import _messages as messages
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._messages import decode

log = logging.getLogger("stepwire")

_MODES = ("sync", "async", "half_async", "geo")


class Control:
    def __init__(
        self, catalog: Catalog, contents: Contents, handlers: Handlers, transfers: Transfers
    ) -> None:
        self._catalog, self._contents, self._transfers = catalog, contents, transfers
        self._waiting_opens = WaitingOpens()
        self._operations: dict[int, Callable[[Request], Reply]] = {
            Op.TABLE: self._table,
            Op.OPEN: self._open,
            Op.LEAVE: self._leave,
            Op.ABORT: self._abort,
            Op.STATUS: self._status,
            Op.STATS: lambda _: take_stats(catalog),
            Op.DROP: self._drop,
            Op.DIGEST: contents.digest,
            Op.ASSIGN: contents.assign,
            Op.DELETE: contents.delete,
            Op.SCAN: contents.scan,
            Op.CALL: handlers.call,
            **transfers.operations,
        }

    def handle(
        self,
        connection: Connection,
        op: int,
        request_id: int,
        table: ServedTable | None,
        ticket: int,
        body: bytes,
    ) -> None:
        request = Request(connection, op, request_id, table, ticket, body)
        request.respond(lambda: self._operations.get(op, self._unknown)(request))

    def dropped(self, connection: Connection) -> None:
        self._waiting_opens.cancel_all(connection)
        for (table, rank), ticket in connection.seats.items():
            table.steps.leave(rank, ticket, connection.number)
        log.debug("connection %d has ended", connection.number)
        for table in {table for table, _ in connection.seats}:
            table.settle()
        self._transfers.dropped(connection)

    def _unknown(self, request: Request) -> Reply:
        raise error(Code.UNSUPPORTED, f"this server has no operation {request.op}; upgrade it")

    def _table(self, request: Request) -> Reply:
        table = self._catalog.find(decode(request.body, messages.TableRequest))
        return messages.TableReply(table.id, table.settings.to_json(), table.load)

    def _open(self, request: Request) -> Reply:
        wanted, table = decode(request.body, messages.Open), request.table
        if not request.ticket:
            raise error(Code.BAD_REQUEST, "an open needs a ticket in its frame")
        if wanted.terms.mode not in _MODES:
            raise error(Code.UNSUPPORTED, f"this server has no mode {wanted.terms.mode!r}")
        if wanted.terms.mode == "geo" and not isinstance(table.store, NativeStore):
            raise error(
                Code.UNSUPPORTED,
                "Geo adds changes to rows, and this server's store only takes gradients; use "
                "another mode",
            )
        connection, opened = request.connection, None
        if table.steps.name not in self._catalog.being_loaded:
            opened = table.steps.open(
                wanted, request.ticket, connection.number, 1 + secrets.randbits(62)
            )
        if opened is None:
            self._waiting_opens.add(request, lambda: request.respond(lambda: self._open(request)))
            return None
        connection.seats[table, wanted.rank] = request.ticket
        log.info(
            "table %r: rank %d opened on connection %d, with %s",
            table.steps.name,
            wanted.rank,
            connection.number,
            wanted.terms,
        )
        return opened

    def _leave(self, request: Request) -> Reply:
        rank = decode(request.body, messages.Leave).rank
        self._waiting_opens.cancel(request.connection, request.ticket)
        request.table.steps.leave(rank, request.ticket, request.connection.number)
        return b""

    def _abort(self, request: Request) -> Reply:
        abort, steps = decode(request.body, messages.Abort), request.table.steps
        session = steps.session
        if abort.rank is None:
            steps.abort(abort.session % 2**64, abort.reason)
        elif steps.holds(abort.rank, request.ticket):
            steps.abort(abort.session % 2**64, f"rank {abort.rank} aborted it: {abort.reason}")
        if steps.session != session:
            log.info("table %r: its session was aborted: %r", steps.name, abort.reason)
        return b""

    def _drop(self, request: Request) -> Reply:
        wanted, catalog = decode(request.body, messages.Drop), self._catalog
        if (table := catalog.with_id(wanted.table)) is None:
            return b""
        native_store(table)
        catalog.check_droppable(table)
        if not wanted.check:
            catalog.drop(table)
            self._contents.discard(table)
            catalog.after_load_or_drop()
            log.info("dropped table %r", table.steps.name)
        return b""

    def _status(self, request: Request) -> Reply:
        steps, store = request.table.steps, request.table.store
        status = messages.Status(steps.clock, steps.session)
        if isinstance(store, NativeStore):
            status.rows, status.bytes = store.rows, store.bytes
            status.version, status.pages = store.version, store.pages
        if decode(request.body, messages.StatusRequest).ranks:
            status.awaited, status.unopened, status.unclosed = steps.ranks()
        return status
