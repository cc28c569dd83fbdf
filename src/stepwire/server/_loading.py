"""A load on the server: new stores are filled beside the tables, and then take their place."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from stepwire.server._catalog import read_settings
from stepwire.server._request import Reply, Request
from stepwire.server._transfer import Surroundings, Transfer, position_in
from stepwire.store._checkpoint import StoredTable
from stepwire.store._dump import restore
from stepwire.store._log_notes import LoadBegan, LoadEnded, LoadPart
from stepwire.store._native import NativeStorage, NativeStore
from stepwire.store._part import Layout, Part
from stepwire.store._share import PartFile, Share, open_whole_share, sealed_ids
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
        TableState(table.name, table.settings.to_json(), table.clock, table.rows)
        for table in manifest.tables
    ]
    return FoundShare(
        [manifest.id, *sealed_ids(directory)], manifest.shard, manifest.shards, tables
    )


class Loading(Transfer):
    """Whatever could refuse the swap is checked at the start, and opens wait from then on."""

    def __init__(self, around: Surroundings, request: Request, storage: NativeStorage) -> None:
        super().__init__(around, request)
        self._id = request.ticket
        self._files: deque[tuple[int, PartFile]] = deque()
        self._tables: list[StoredTable] = []
        names = {state.name for state in self.begin.tables}
        if len(names) < len(self.begin.tables):
            raise error(Code.BAD_REQUEST, "a load lists a table twice")
        for state in self.begin.tables:
            settings = read_settings(state.settings)
            around.catalog.check_replaceable(state.name, settings)
            store = storage.open(state.name, settings, state.clock)
            self._tables.append(StoredTable(state.name, settings, state.clock, store))
        around.catalog.check_room(names)
        self._names = names
        around.catalog.being_loaded |= names
        around.catalog.journal.note(LoadBegan(self._id, self.begin))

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
        directory = self.around.directory(wanted.name)
        self._start_work()
        self.around.in_background(
            lambda: open_whole_share(directory, wanted.id),
            lambda found: self._attempt(lambda: self._plan(found.result(), wanted)),
        )
        return b""

    def swap(self, request: Request) -> Reply:
        """The moment of a load or restore: all its tables are replaced, and then it is answered."""
        self._check_ready()
        catalog, begin = self.around.catalog, self.begin
        catalog.check_place(begin.shard, begin.shards)
        catalog.check_room(self._names)
        for name, settings in ((table.name, table.settings) for table in self._tables):
            catalog.check_settings(name, settings)
        tables, self._tables, ids = self._tables, [], []
        for table in tables:
            served, old = catalog.replace(table, begin.shard, begin.shards, begin.group, self._id)
            if isinstance(old, NativeStore):
                self.around.holds.when_free(served, old.discard)
            ids.append(served.id)
        if tables:
            catalog.journal.note(LoadEnded(self._id, ids))
        return b""

    def end(self, published: bool, then: Callable[[], object]) -> None:
        self.ended = True
        self._files.clear()
        if self._tables:
            self.around.catalog.journal.note(LoadEnded(self._id, None))
        while self._tables:
            self._tables.pop().store.discard()
        names, self._names = self._names, set()
        self.around.catalog.stop_loading(names)
        then()

    def _plan(self, share: Share, wanted: ShareRequest) -> None:
        listed = [(table.name, table.clock) for table in share.manifest.tables]
        if share.manifest.id != wanted.id or listed != [(t.name, t.clock) for t in self._tables]:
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
        self.around.in_background(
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
        self.around.catalog.journal.note(LoadPart(self._id, position), part.data)

    def _attempt(self, step: Callable[[], None]) -> None:
        if self._working and not self.ended:
            try:
                step()
            except Exception as failure:
                self._finish_work(failure)
