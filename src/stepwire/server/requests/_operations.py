"""The operations off the data path. They run on the loop's thread, as ordinary Python."""

import logging
from collections.abc import Callable

from stepwire.server.metrics._stats import take_stats
from stepwire.server.net._connection import ClientConnection
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._handlers import Handlers
from stepwire.server.requests._repair_requests import Repairs
from stepwire.server.requests._row_requests import Contents, native_store
from stepwire.server.requests._session_requests import Sessions
from stepwire.server.requests._transfer_requests import Transfers
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._native import NativeStorage, NativeStore
from stepwire.store._store import PluginStore
from stepwire.wire import _messages as messages
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._messages import decode

log = logging.getLogger("stepwire")


class Control:
    def __init__(
        self,
        catalog: Catalog,
        contents: Contents,
        sessions: Sessions,
        repairs: Repairs,
        handlers: Handlers,
        transfers: Transfers,
    ) -> None:
        self._catalog, self._contents, self._transfers = catalog, contents, transfers
        self._sessions = sessions
        self._operations: dict[int, Callable[[Request], Reply]] = {
            Op.TABLE: self._table,
            Op.OPEN: sessions.open,
            Op.LEAVE: sessions.leave,
            Op.CONFIRM: sessions.confirm,
            Op.ABORT: sessions.abort,
            Op.FREEZE: repairs.freeze,
            Op.SETTLE: repairs.settle,
            Op.STATUS: self._status,
            Op.STATS: lambda _: take_stats(catalog),
            Op.DROP: self._drop,
            Op.DIGEST: contents.digest,
            Op.ASSIGN: contents.assign,
            Op.DELETE: contents.delete,
            Op.SCAN: contents.scan,
            Op.SHARE_AREA: self._share_area,
            Op.CALL: handlers.call,
            **transfers.operations,
        }

    def handle(
        self,
        connection: ClientConnection,
        op: int,
        request_id: int,
        table: ServedTable | None,
        tag: int,
        body: bytes,
    ) -> None:
        request = Request(connection, op, request_id, table, tag, body)
        request.respond(lambda: self._operations.get(op, self._unknown)(request))

    def dropped(self, connection: ClientConnection) -> None:
        log.debug("connection %d has ended", connection.number)
        self._sessions.dropped(connection)
        self._transfers.dropped(connection)

    def _unknown(self, request: Request) -> Reply:
        raise error(Code.UNSUPPORTED, f"this server has no operation {request.op}; upgrade it")

    def _share_area(self, request: Request) -> Reply:
        # A plug-in store would be given memory that a client can change.
        if isinstance(self._catalog.storage, NativeStorage) and request.connection.accept_area():
            return b""
        raise error(Code.UNSUPPORTED, "this server cannot use the client's area; send copies")

    def _table(self, request: Request) -> Reply:
        wanted, read_only = (
            decode(request.body, messages.TableRequest),
            request.connection.read_only,
        )
        if read_only and wanted.settings is not None and not self._catalog.has(wanted.name):
            raise error(
                Code.READ_ONLY,
                f"there is no table {wanted.name!r} (`stepwire stats` lists them), and {read_only}",
            )
        table = self._catalog.find(wanted)
        return messages.TableReply(table.id, table.settings.to_json(), table.load)

    def _drop(self, request: Request) -> Reply:
        wanted, catalog = decode(request.body, messages.Drop), self._catalog
        if (table := catalog.with_id(wanted.table)) is None:
            return b""
        store = native_store(table)
        catalog.check_droppable(table)
        if not wanted.check:
            catalog.drop(table)
            store.discard()
            catalog.after_load_or_drop()
            log.info("dropped table %r", table.steps.name)
        return b""

    def _status(self, request: Request) -> Reply:
        lead, store = request.table.lead.steps, request.table.store
        wanted = decode(request.body, messages.StatusRequest)
        status = messages.Status(request.table.steps.clock, lead.session)
        if wanted.disconnected:
            status.disconnected = lead.disconnected_ranks()
        if isinstance(store, NativeStore):
            status.rows, status.bytes = store.rows, store.bytes
            status.version, status.pages = store.version, store.pages
        elif (
            isinstance(store, PluginStore)
            and not (wanted.ranks or wanted.disconnected)
            and (rows := store.rows) is not None
        ):
            # With no page to scan, a client would list the rows as none, and not hear why.
            status.rows, status.pages = rows, 1
        if wanted.ranks:
            status.awaited, status.unopened, status.unclosed = lead.ranks()
        return status
