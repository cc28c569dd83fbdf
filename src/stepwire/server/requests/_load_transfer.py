"""A load on the server: new stores are filled beside the tables, and then take their place."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._part import Part
from stepwire.checkpoint._share import PartFile, Share, open_whole_share, sealed_ids
from stepwire.checkpoint._transfer_messages import FoundShare, Load, ShareRequest
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._context import ServerContext
from stepwire.server.requests._served_transfer import ServedTransfer, position_in
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._loads import check_settings
from stepwire.server.snapshots._installer import Installer
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import decode


def find_share(directory: Path, checkpoint_id: str | None) -> FoundShare:
    if not directory.is_dir():
        raise error(
            Code.NO_CHECKPOINT,
            f"this server has no checkpoint {directory.name!r}; give a name that was given to "
            f"checkpoint(), as listed in {str(directory.parent)!r}",
        )
    manifest = open_whole_share(directory, checkpoint_id).manifest
    tables = [LiveTable.of([table]) for table in manifest.tables]
    return FoundShare(
        [manifest.id, *sealed_ids(directory)], manifest.shard, manifest.shards, tables
    )


class LoadTransfer(ServedTransfer):
    """Whatever could refuse the swap is checked at the start, and opens wait from then on."""

    def __init__(self, context: ServerContext, request: Request, wanted: Load) -> None:
        super().__init__(context, request)
        self._names = {table.name for table in wanted.tables}
        self._files: deque[tuple[int, PartFile]] = deque()
        context.catalog.check_place(wanted.shard, wanted.shards)
        check_settings(context.catalog, wanted.tables)
        for table in wanted.tables:
            _check_not_in_use(context.catalog, table.name)
        context.catalog.check_room(self._names, context.limits.tables)
        self._installer = Installer(context.shard, request.tag, wanted)

    def discard_old(self, request: Request) -> Reply:
        self._check_ready()
        self.context.pre_images.give_up_listings_of(self._names)
        self._installer.discard_old()
        return b""

    def put_part(self, request: Request) -> Reply:
        self._check_ready()
        try:
            self._installer.add(position_in(self._installer.tables, request), request.body)
        except Exception as failure:
            self._finish_work(failure)  # What is left must never be swapped in.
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
        self.context.catalog.check_room(self._names, self.context.limits.tables)
        self._installer.swap()
        self._finish_work(error(Code.BAD_REQUEST, "this load has been swapped in already"))
        return b""

    def end(self, published: bool, then: Callable[[], object]) -> None:
        self.ended = True
        self._files.clear()
        self._installer.close()
        then()

    def _plan(self, share: Share, wanted: ShareRequest) -> None:
        listed = [(table.name, table.clock, table.skipped) for table in share.manifest.tables]
        staged = [(table.name, table.clock, table.skipped) for table in self._installer.tables]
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
        self._installer.add(position, part.result().data)
        self._advance(len(part.result().keys))
        if not more:
            self._finish_work()

    def _attempt(self, step: Callable[[], None]) -> None:
        if self._working and not self.ended:
            try:
                step()
            except Exception as failure:
                self._finish_work(failure)


def _check_not_in_use(catalog: Catalog, name: str) -> None:
    if catalog.load_of(name):
        raise error(
            Code.TABLE_IN_USE,
            f"another client is loading or altering table {name!r}; let one rank do that",
        )
    if name in catalog.by_name and catalog.by_name[name].lead.steps.has_connected_rank():
        raise error(
            Code.TABLE_IN_USE,
            f"a rank has a session on table {name!r}, so nothing was loaded; load before the "
            "ranks open their sessions, or end it with table.abort()",
        )
