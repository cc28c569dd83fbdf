"""The requests that find, create and drop a table, ask about it, and change its rows."""

import logging
import secrets

import msgspec

from stepwire.checkpoint._part import Layout
from stepwire.coordinator._events import Failed
from stepwire.log._changes import Assigned, Created, Deleted, Dropped, Happened, Noted
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._context import ServerContext
from stepwire.server.shard._loads import has_same_layout
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._table_changes import check_no_session
from stepwire.store._capabilities import Capability
from stepwire.store._settings import TableSettings
from stepwire.wire import _messages as messages
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import decode, decode_with

log = logging.getLogger("stepwire")


class TableRequests:
    def __init__(self, context: ServerContext) -> None:
        self._context, self._shard, self._catalog = context, context.shard, context.catalog

    def find(self, request: Request) -> Reply:
        """Creates the table if it is missing and the request has settings."""
        wanted, catalog = decode(request.body, messages.TableRequest), self._catalog
        catalog.check_place(wanted.shard, wanted.shards)
        settings = None if wanted.settings is None else _read_settings(wanted.settings)
        table = self._named(wanted.name) or self._create(
            wanted, settings, request.connection.read_only
        )
        catalog.check_group(table, wanted.group)
        if settings is not None and (differences := table.settings.differences(settings)):
            can_alter = Capability.SNAPSHOT in catalog.storage.capabilities and not catalog.is_copy
            can_alter = can_alter and has_same_layout(table.settings, settings)
            raise error(
                Code.CONFIG_MISMATCH,
                f"table {wanted.name!r} exists with {'; '.join(differences)}. Give its name "
                f"alone to use it as it is{' or to change it with alter()' if can_alter else ''}, "
                "or choose another name",
            )
        return _reply_for(table)

    def find_to_drop(self, request: Request) -> Reply:
        name, catalog = decode(request.body, messages.TableRequest).name, self._catalog
        load = catalog.load_of(name)
        shards = load.request.shards if load else catalog.place[1]
        if (table := self._named(name)) is None:
            other = next(iter(catalog.by_name.values()), None)
            return messages.Holding(None, other.group if other else None, shards)
        catalog.storage.require(Capability.SNAPSHOT, name)
        found = _reply_for(table)
        # A table from a log of format 1 or 2 may have rows, and no history yet.
        found.is_untouched &= not table.store.rows
        return messages.Holding(found, table.group, shards)

    def drop(self, request: Request) -> Reply:
        wanted, catalog = decode(request.body, messages.Drop), self._catalog
        if (
            table := catalog.by_id.get(wanted.table) or catalog.discarded.get(wanted.table)
        ) is None:
            return b""
        if catalog.load_of(table.name):
            raise error(
                Code.TABLE_IN_USE,
                f"a client is loading table {table.name!r}; drop it once that is done",
            )
        lead = table.lead
        ends_session = wanted.is_broken and lead.steps.session
        if not ends_session:
            check_no_session(catalog, table, "drop")
        elif lead.steps.has_connected_rank():
            raise error(
                Code.TABLE_IN_USE,
                f"ranks are connected to table {table.name!r}; stop them, and then drop it",
            )
        if not wanted.check:
            if ends_session:
                cause = f"table {table.name!r} was dropped"
                self._shard.apply(Happened(lead.id, Failed(Code.STATE_LOST, cause)))
            self._shard.apply(Dropped(table.id))
            log.info("dropped table %r", table.name)
        return b""

    def status(self, request: Request) -> Reply:
        table = self._catalog.with_id(request.table_id)
        wanted, lead = decode(request.body, messages.StatusRequest), table.lead.steps
        status = messages.Status(table.steps.clock, lead.session)
        if wanted.disconnected:
            status.disconnected = lead.disconnected_ranks()
        if wanted.ranks:
            status.awaited, status.unopened, status.unclosed = lead.ranks()
        if wanted.report:
            status.report = table.report()
        if wanted.usage:
            status.usage = self._usage(table, request.connection.channel)
        # A rank that asks whom it waits for must not make a plug-in store count its rows.
        is_about_rows = not (wanted.ranks or wanted.disconnected or wanted.report)
        if is_about_rows and Capability.COUNT_ROWS in self._catalog.storage.capabilities:
            status.rows = table.store.rows
        return status

    def assign(self, request: Request) -> Reply:
        message, data = decode_with(request.body, messages.Assign)
        table = self._catalog.with_id(request.table_id)
        change = Assigned(
            table.id, message.replace, _id_of(request), message.slots > 0, message.keeps_slots
        )
        if message.slots and change.request not in self._catalog.applied:
            self._catalog.storage.require(Capability.SNAPSHOT, table.name)
            if message.slots != (floats := Layout.of(table.settings).slot_floats):
                raise error(
                    Code.CONFIG_MISMATCH,
                    f"table {table.name!r} has been altered, and has {floats} floats of slots for "
                    f"each row, not {message.slots}; ask for it again with client.table()",
                )
        return self._change_rows(request, change, data)

    def delete(self, request: Request) -> Reply:
        return self._change_rows(request, Deleted(request.table_id, _id_of(request)), request.body)

    def note(self, request: Request) -> Reply:
        note = messages.Note(decode(request.body, messages.Note).text, request.connection.channel)
        if _id_of(request) not in self._catalog.applied:
            self._shard.apply(Noted(request.table_id, note, _id_of(request)))
        return b""

    def _usage(self, table: ServedTable, asker: int) -> messages.Usage:
        usage = messages.Usage(table.note.text, "gone", table.lead.steps.has_connected_rank())
        if self._context.is_connected(table.note.channel):
            usage.author = "asker" if table.note.channel == asker else "connected"
        return usage

    def share_area(self, request: Request) -> Reply:
        capabilities = self._catalog.storage.capabilities
        if Capability.IN_PLACE in capabilities and request.connection.accept_area():
            return b""
        raise error(Code.UNSUPPORTED, "this server cannot use the client's area; send copies")

    def _named(self, name: str) -> ServedTable | None:
        """A table that a load has discarded is found too, since its id will come back."""
        if (table := self._catalog.by_name.get(name)) is None and (
            load := self._catalog.load_of(name)
        ):
            return load.discarded.get(name)
        return table

    def _change_rows(self, request: Request, change: Assigned | Deleted, data: bytes) -> Reply:
        if change.request in self._catalog.applied:
            return b""
        again = self.assign if isinstance(change, Assigned) else self.delete
        if self._context.barrier.has_to_wait(request, again, [self._catalog.with_id(change.table)]):
            return None
        self._shard.apply(change, data)
        return b""

    def _create(
        self, wanted: messages.TableRequest, settings: TableSettings | None, read_only: str | None
    ) -> ServedTable:
        catalog, name = self._catalog, wanted.name
        if settings is None:
            raise error(
                Code.UNKNOWN_TABLE, f"there is no table {name!r}; give its dim to create it"
            )
        if read_only:
            raise error(
                Code.READ_ONLY,
                f"there is no table {name!r} (`stepwire stats` lists them), and {read_only}",
            )
        if (load := catalog.load_of(name)) and load.settings[name].differences(settings):
            raise error(
                Code.CONFIG_MISMATCH,
                f"a client is loading table {name!r} with other settings; give those that it was "
                "saved with, or choose another name",
            )
        catalog.check_room({name}, self._context.limits.tables)
        table_id = next(catalog.unused_ids())
        model = wanted.model or 1 + secrets.randbits(62)
        self._shard.apply(
            Created(table_id, name, settings, wanted.group, wanted.shard, wanted.shards, model)
        )
        log.info("created table %r, of dim %d", name, settings.dim)
        return catalog.by_name[name]


def _reply_for(table: ServedTable) -> messages.TableReply:
    is_untouched = not (table.steps.history or table.lineage.load)
    return messages.TableReply(
        table.id, table.settings.to_json(), table.shown_lineage, is_untouched
    )


def _id_of(request: Request) -> tuple[int, int] | None:
    """The id stays the same when the request is sent again on a new connection."""
    return (request.connection.channel, request.id) if request.id else None


def _read_settings(fields: dict[str, object]) -> TableSettings:
    try:
        return TableSettings.from_json(fields)
    except msgspec.ValidationError as cause:
        raise error(Code.BAD_REQUEST, f"the table's settings are not valid: {cause}") from None
