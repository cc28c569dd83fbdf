"""A load on the server: new stores are filled beside the tables, and then take their place."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from stepwire.checkpoint._columns import restore
from stepwire.checkpoint._part import Layout, Part
from stepwire.checkpoint._share import PartFile, Share, open_whole_share, sealed_ids
from stepwire.checkpoint._tables import StoredTable
from stepwire.log._notes import LoadBegan, LoadEnded, LoadPart
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._row_requests import native_store
from stepwire.server.requests._served_transfer import (
    ServedTransfer,
    ServerContext,
    position_in,
    read_begin,
)
from stepwire.server.shard._catalog import read_settings
from stepwire.store._native import NativeStorage, NativeStore
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import decode
from stepwire.wire._transfer_messages import FoundShare, ShareRequest, TableState


def find_share(directory: Path, checkpoint_id: str | None) -> FoundShare:
    if not directory.is_dir():
        raise error(
            Code.NO_CHECKPOINT,
            f"this server has no checkpoint {directory.name!r}; give a name that was given to "
            f"checkpoint(), as listed in {str(directory.parent)!r}",
        )
    manifest = open_whole_share(directory, checkpoint_id).manifest
    tables = [
        TableState(
            table.name, table.settings.to_json(), table.clock, table.rows, skipped=table.skipped
        )
        for table in manifest.tables
    ]
    return FoundShare(
        [manifest.id, *sealed_ids(directory)], manifest.shard, manifest.shards, tables
    )


class LoadTransfer(ServedTransfer):
    """Whatever could refuse the swap is checked at the start, and opens wait from then on."""

    def __init__(self, context: ServerContext, request: Request, storage: NativeStorage) -> None:
        super().__init__(context, request)
        self.begin, self._id = read_begin(context, request), request.tag
        self._discarded_ids: dict[str, int] = {}
        self._files: deque[tuple[int, PartFile]] = deque()
        self._tables: list[StoredTable] = []
        names = {state.name for state in self.begin.tables}
        if len(names) < len(self.begin.tables):
            raise error(Code.BAD_REQUEST, "a load lists a table twice")
        for state in self.begin.tables:
            settings = read_settings(state.settings)
            context.catalog.check_replaceable(state.name, settings)
            store = storage.open(state.name, settings, state.clock, state.skipped)
            self._tables.append(
                StoredTable(state.name, settings, state.clock, store, state.skipped)
            )
        context.catalog.check_room(names)
        self._names = names
        context.catalog.being_loaded |= names
        context.catalog.journal.record(LoadBegan(self._id, self.begin))

    def discard_old(self, request: Request) -> Reply:
        """Drops the tables that are to be replaced. The swap brings them back under their ids."""
        catalog = self.context.catalog
        for table in map(catalog.named, filter(catalog.has, sorted(self._names))):
            lead = table.lead
            lead.steps.abort(lead.steps.session or 0, "a checkpoint was loaded into the table")
            lead.send_ready_replies()
            catalog.drop(table)
            native_store(table).discard()
            self._discarded_ids[table.steps.name] = table.id
        return b""

    def put_part(self, request: Request) -> Reply:
        self._check_ready()
        try:
            position = position_in(self._tables, request)
            self._stage(position, Part(Layout.of(self._tables[position].settings), request.body))
        except Exception as failure:
            self._finish_work(failure)  # So that what is left can never be swapped in.
            raise
        return b""

    def read_share(self, request: Request) -> Reply:
        wanted = decode(request.body, ShareRequest)
        directory = self.context.directory(wanted.name)
        self._start_work()
        self.context.in_background(
            lambda: open_whole_share(directory, wanted.id),
            lambda found: self._attempt(lambda: self._plan(found.result(), wanted)),
        )
        return b""

    def swap(self, request: Request) -> Reply:
        """The moment of a load or restore: all its tables are replaced, and then it is answered."""
        self._check_ready()
        catalog, begin = self.context.catalog, self.begin
        catalog.check_place(begin.shard, begin.shards)
        catalog.check_room(self._names)
        for name, settings in ((table.name, table.settings) for table in self._tables):
            catalog.check_settings(name, settings)
        tables, self._tables = self._tables, []
        # Those that had ids come first, so that a new table cannot take the position of one.
        for table in sorted(tables, key=lambda each: each.name not in self._discarded_ids):
            earlier = self._discarded_ids.get(table.name, 0)
            place = begin.shard, begin.shards, begin.group
            _, old = catalog.replace(table, *place, self._id, earlier * catalog.is_vacant(earlier))
            if isinstance(old, NativeStore):
                old.discard()
        if tables:
            ids = [catalog.named(table.name).id for table in tables]
            catalog.journal.record(LoadEnded(self._id, ids))
        return b""

    def end(self, published: bool, then: Callable[[], object]) -> None:
        self.ended = True
        self._files.clear()
        if self._tables:
            self.context.catalog.journal.record(LoadEnded(self._id, None))
        while self._tables:
            self._tables.pop().store.discard()
        names, self._names = self._names, set()
        self.context.catalog.stop_loading(names)
        then()

    def _plan(self, share: Share, wanted: ShareRequest) -> None:
        if not self.begin.counts_skips and any(table.skipped for table in share.manifest.tables):
            raise error(
                Code.NEWER_FORMAT,
                f"checkpoint {wanted.name!r} has format version 2; upgrade stepwire on this client",
            )
        listed = [(table.name, table.clock, table.skipped) for table in share.manifest.tables]
        staged = [(table.name, table.clock, table.skipped) for table in self._tables]
        if share.manifest.id != wanted.id or listed != staged:
            raise error(Code.INTERRUPTED, f"checkpoint {wanted.name!r} was replaced meanwhile")
        for position, entry in enumerate(share.manifest.tables):
            self._files.extend((position, file) for file in share.files(entry))
        if not self._read_next():
            self._finish_work()

    def _read_next(self) -> bool:
        """Another thread reads. The loop inserts, since only it may use the memory budget."""
        if not self._files:
            return False
        position, file = self._files.popleft()
        self.context.in_background(
            file.read, lambda part: self._attempt(lambda: self._insert(position, part))
        )
        return True

    def _insert(self, position: int, part: Future[Part]) -> None:
        more = self._read_next()
        self._stage(position, part.result())
        self._advance(len(part.result().keys))
        if not more:
            self._finish_work()

    def _stage(self, position: int, part: Part) -> None:
        restore(self._tables[position].store, part)
        self.context.catalog.journal.record(LoadPart(self._id, position), part.data)

    def _attempt(self, step: Callable[[], None]) -> None:
        if self._working and not self.ended:
            try:
                step()
            except Exception as failure:
                self._finish_work(failure)
