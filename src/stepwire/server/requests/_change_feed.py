"""A leader's side of one follower: sets of the rows that have changed since the last set."""

from collections.abc import Callable
from typing import NamedTuple

from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._snapshot import ChangedKeys
from stepwire.checkpoint._transfer_messages import ChangeSet, Follow
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._context import ServerContext
from stepwire.server.requests._served_transfer import ServedTransfer, next_part_of
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.snapshots._reader import Reader
from stepwire.store._store import Store
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

# Keys that were deleted and have come back are listed again, so there can be more than entries.
_LISTED_FRACTION = 2.0


class _Sent(NamedTuple):
    """How far the follower has got with one table."""

    store: Store
    history: int
    changed: ChangedKeys


class ChangeFeed(ServedTransfer):
    def __init__(self, context: ServerContext, request: Request, has: list[LiveTable]) -> None:
        """What the follower `has` already is not sent again, if it is still the same."""
        super().__init__(context, request)
        self._models = {copy.name: copy.model for copy in has}  # The follower has these tables.
        self._sent: dict[ServedTable, _Sent] = {}
        for copy in has:
            table = context.catalog.by_name.get(copy.name)
            if table and (table.lineage, table.steps.history) == (copy.lineage, copy.history):
                self._note_sent(table, None)
        self._reader = Reader(context.pre_images, [])
        self._is_asked = False

    def follow(self, request: Request, wanted: Follow) -> Reply:
        if self._is_asked or not self._reader.is_read:
            raise error(Code.BAD_REQUEST, "a follower must read one set before it asks for more")
        self._is_asked = True
        self.context.respond_later(request, self._next_set(wanted.wait_seconds))
        return None

    def next_part(self, request: Request) -> Reply:
        self.context.respond_later(request, next_part_of(self._reader))
        return None

    def end(self, published: bool, then: Callable[[], object]) -> None:
        self.ended = True
        self._reader.close()
        while self._sent:
            self._sent.popitem()[1].changed.close()
        then()

    async def _next_set(self, wait_seconds: float) -> Reply:
        catalog = self.context.catalog
        await self._reader.rest()
        if wait_seconds and (self._refusal() or not (self._due() or self._dropped())):
            await self._next_change(wait_seconds)
        self._reader.check_open()
        self._is_asked = False
        for table in [each for each in self._sent if catalog.by_id.get(each.id) is not each]:
            self._sent.pop(table).changed.close()
        if refusal := self._refusal():
            return ChangeSet(*catalog.place, [], [], refusal)
        for name in (dropped := self._dropped()):
            del self._models[name]
        self._reader.close()
        self._reader = self._read(self._due())
        self._models |= {table.name: table.model for table in self._reader.tables}
        return ChangeSet(
            *catalog.place, self._reader.tables, dropped, None, self.context.stoppage()
        )

    def _dropped(self) -> list[str]:
        """The follower's tables that a user has dropped here."""
        models = self.context.catalog.dropped_models
        return [name for name, model in self._models.items() if model in models]

    def _refusal(self) -> str | None:
        """Why the follower would lose a model if it took this shard's state."""
        catalog = self.context.catalog
        for name, model in self._models.items():
            table = catalog.by_name.get(name)
            if model in catalog.dropped_models:
                continue
            if table is None:
                how = "no longer has"
            elif table.lineage.model != model and not table.lineage.load:
                how = "has created another model in place of"
            else:
                continue
            return (
                f"the leader {how} table {name!r}, which nobody has dropped: it has been restarted "
                "without its rows, or a load with discard_old is unfinished. Load a checkpoint "
                "that has it there, or restart this follower to take the leader's state as it is"
            )
        return None

    async def _next_change(self, seconds: float) -> None:
        """`Shard.apply` emits the signal when tables come or go. Rows change without the GIL.

        So their table sets the storage's flag `wants_attention`, and the loop emits the signal.
        """
        for sent in () if self._refusal() else self._sent.values():
            sent.changed.report_next_change()
        await self.context.tasks.sleep(seconds, until=self.context.shard.changed)

    def _due(self) -> list[ServedTable]:
        return [table for table in self.context.catalog.tables if not self._is_sent(table)]

    def _is_sent(self, table: ServedTable) -> bool:
        sent = self._continued(table)
        return sent is not None and sent.history == table.steps.history and sent.changed.is_empty

    def _continued(self, table: ServedTable) -> _Sent | None:
        """None if the table has to be sent whole."""
        sent = self._sent.get(table)
        if sent is None or sent.store is not table.store or sent.changed.is_lost:
            return None
        return sent

    def _read(self, tables: list[ServedTable]) -> Reader:
        since = {table: sent.changed for table in tables if (sent := self._continued(table))}
        for table in tables:
            self._note_sent(table, since.get(table))
        return Reader(
            self.context.pre_images,
            tables,
            weights_only=True,
            since=since,
            holds_writers=False,
            for_follower=True,
        )

    def _note_sent(self, table: ServedTable, changed: ChangedKeys | None) -> None:
        """Without `changed`, the follower has or gets the whole table."""
        if changed is None:
            if table in self._sent:
                self._sent[table].changed.close()
            changed = ChangedKeys(table.store, _LISTED_FRACTION)
        self._sent[table] = _Sent(table.store, table.steps.history, changed)
