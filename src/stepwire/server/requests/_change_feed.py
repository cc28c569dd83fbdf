"""A leader's side of one follower: batches of the rows that have changed since the last."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from stepwire.checkpoint._snapshot import Changes, Snapshot
from stepwire.server.net._request import Reply, Request
from stepwire.server.net._tasks import outcome_of
from stepwire.server.requests._row_requests import as_stored
from stepwire.server.requests._save_transfer import next_part_of
from stepwire.server.requests._served_transfer import ServedTransfer, ServerContext
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.snapshots._reader import Entry
from stepwire.store._native import NativeStore
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._transfer_messages import ChangeSet, Follow, FollowedTable

# Under heavy training a follower rests longer than a save does. Changes coalesce meanwhile.
_REST_FACTOR = 24
# Keys that were deleted and have come back are listed again, so there can be more than entries.
_LISTED_SHARE = 2.0


class _Sent(NamedTuple):
    """How far the follower has got with one table."""

    store: NativeStore
    clock: int
    changes: Changes


class ChangeFeed(ServedTransfer):
    def __init__(self, context: ServerContext, request: Request) -> None:
        super().__init__(context, request)
        self._sent: dict[ServedTable, _Sent] = {}
        self._view = context.snapshots.open([], False)
        self._is_asked = False

    def follow(self, request: Request, wanted: Follow) -> Reply:
        if self._is_asked or not self._view.is_read:
            raise error(Code.BAD_REQUEST, "a follower must read one batch before it asks for more")
        self._is_asked = True
        self.context.respond_later(request, self._next_batch(wanted.wait_seconds))
        return None

    def next_part(self, request: Request) -> Reply:
        self.context.respond_later(request, next_part_of(self._view))
        return None

    def end(self, published: bool, then: Callable[[], object]) -> None:
        self.ended = True
        self._view.close()
        while self._sent:
            self._sent.popitem()[1].changes.close()
        then()

    async def _next_batch(self, wait_seconds: float) -> Reply:
        snapshots, catalog = self.context.snapshots, self.context.catalog
        await self._view.rest()
        if wait_seconds and not self._due() and len(self._sent) == len(catalog.tables):
            for each in self._sent.values():
                each.changes.ask_for_news()
            alarm = self.context.tasks.alarm(wait_seconds)
            snapshots.on_news[wake := partial(self.context.tasks.ring, alarm)] = None
            await outcome_of(alarm)
            snapshots.on_news.pop(wake, None)
        self._view.check_open()
        self._view.close()
        self._is_asked, batch = False, ChangeSet(*catalog.place, [], [])
        for table in [each for each in self._sent if each.dropped]:
            self._sent.pop(table).changes.close()
            batch.dropped.append(table.id)
        entries = [self._enter(table, batch) for table in self._due()]
        self._view = snapshots.open(entries, False, _REST_FACTOR)
        self._view.rests_at_end = all(each.settings is None for each in batch.tables)
        return batch

    def _due(self) -> list[ServedTable]:
        return [table for table in self.context.catalog.tables if not self._is_sent(table)]

    def _is_sent(self, table: ServedTable) -> bool:
        sent = self._continued(table)
        return sent is not None and sent.changes.is_empty and sent.clock == table.steps.clock

    def _continued(self, table: ServedTable) -> _Sent | None:
        """None if the table has to be sent whole."""
        sent = self._sent.get(table)
        return (
            None if sent is None or sent.store is not table.store or sent.changes.is_lost else sent
        )

    def _enter(self, table: ServedTable, batch: ChangeSet) -> Entry:
        stored = as_stored(table)
        described = FollowedTable(table.id, stored.name, stored.clock, stored.skipped, table.load)
        if (sent := self._continued(table)) is not None:
            changes, snapshot = sent.changes, Snapshot(stored.store, True, sent.changes, True)
        else:
            if table in self._sent:
                self._sent[table].changes.close()
            changes, snapshot = Changes(stored.store, _LISTED_SHARE), Snapshot(stored.store, True)
            described.settings = stored.settings.to_json()
        self._sent[table] = _Sent(stored.store, stored.clock, changes)
        batch.tables.append(described)
        return Entry(table, stored, snapshot)
