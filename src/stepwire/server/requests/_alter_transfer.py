"""An alter on the server: a table is loaded from itself, with other settings."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from stepwire.checkpoint._altered import altered_part
from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._transfer_messages import Alter, Load
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._context import ServerContext
from stepwire.server.requests._load_transfer import LoadTransfer
from stepwire.server.shard._loads import has_same_layout
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._table_changes import DOUBTED, check_no_session
from stepwire.server.snapshots._reader import Reader
from stepwire.store._settings import TableSettings
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import decode, hash_of


class AlterTransfer(LoadTransfer):
    """Assigns and deletes wait until the swap, since the new store would lack them."""

    def __init__(self, context: ServerContext, request: Request) -> None:
        wanted, table = decode(request.body, Alter), context.catalog.with_id(request.table_id)
        context.catalog.check_group(table, wanted.group)
        # A shard that has been altered already takes part with nothing to do.
        self._held = [] if wanted.is_decided and table.lineage == wanted.lineage else [table]
        altered = [_described(context, each, wanted, request.tag) for each in self._held]
        super().__init__(context, request, Load(wanted.shard, wanted.shards, wanted.group, altered))
        context.barrier.block(self._held)
        self._reader = Reader(context.pre_images, self._held)
        self._start_work()
        copying = context.tasks.start(self._copy(table.settings))
        copying.add_done_callback(lambda _: self._finish_work(copying.exception()))

    def discard_old(self, request: Request) -> Reply:
        raise error(Code.BAD_REQUEST, "an alter needs the old rows")

    def swap(self, request: Request) -> Reply:
        reply = super().swap(request)
        self._let_go()
        return reply

    def end(self, published: bool, then: Callable[[], object]) -> None:
        self._reader.close()
        super().end(published, then)
        self._let_go()

    def _let_go(self) -> None:
        held, self._held = self._held, []
        self.context.barrier.unblock(held)

    async def _copy(self, earlier: TableSettings) -> None:
        while found := await self._reader.next_part():
            convert = partial(altered_part, found[1], earlier, self._installer.tables[0])
            part = await self.context.tasks.in_background(convert)
            self._reader.check_open()
            self._installer.add(0, part.data)
            self._advance(len(part.keys))


def _described(context: ServerContext, table: ServedTable, wanted: Alter, tag: int) -> LiveTable:
    """The table as the alter will leave it. Raises if it cannot be altered."""
    # A shard that has lost the end of its log may be several alters behind.
    before = replace(wanted.lineage, alters=wanted.lineage.alters - 1)
    if wanted.is_decided and table.lineage.alters < before.alters:
        before = replace(before, alters=table.lineage.alters)
    if not wanted.is_decided:
        check_no_session(context.catalog, table, "alter")
    if table.is_doubted:
        raise error(Code.STATE_LOST, f"table {table.name!r} cannot be altered: {DOUBTED}")
    if (table.lineage, table.steps.clock) != (before, wanted.clock):
        raise error(Code.INTERRUPTED, "the table was changed as the alter began; try again")
    if not has_same_layout(table.settings, wanted.settings):
        raise error(Code.BAD_REQUEST, "an alter cannot change a table's dim, partition or shape")
    now = table.describe()
    history, alters = hash_of(now.history, tag), wanted.lineage.alters
    return replace(now, settings=wanted.settings, history=history, alters=alters, undoable=False)
