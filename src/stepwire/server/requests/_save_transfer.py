"""A save on the server: a snapshot goes to the client in parts, or to a share under `data_dir`."""

import enum
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np

from stepwire.checkpoint._manifest import Manifest
from stepwire.checkpoint._snapshot import Changes, Snapshot
from stepwire.server.net._request import Reply, Request, Tagged
from stepwire.server.net._tasks import outcome_of
from stepwire.server.requests._row_requests import as_stored, count_rows
from stepwire.server.requests._served_transfer import (
    ServedTransfer,
    ServerContext,
    position_in,
    read_begin,
)
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.snapshots._reader import Entry, View
from stepwire.store._native import NativeStore
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import decode
from stepwire.wire._transfer_messages import (
    NextPart,
    Rewind,
    ShareRequest,
    SnapshotTables,
    TableState,
)

# A shard holds its steps until the client has heard from all the others, or for this long.
_HOLD_SECONDS = 1.0
# With more of a table changed than this, a delta gains little by knowing which rows.
_DELTA_SHARE = 0.25


class _Verdict(enum.Enum):
    PUBLISH = enum.auto()
    KEEP = enum.auto()
    DISCARD = enum.auto()


class SaveTransfer(ServedTransfer):
    def __init__(self, context: ServerContext, request: Request) -> None:
        super().__init__(context, request)
        self.begin = begin = read_begin(context, request)
        self.is_patient = begin.is_listing
        only = None if begin.only is None else set(begin.only)
        served = [
            each for each in context.catalog.tables if only is None or each.steps.name in only
        ]
        served.sort(key=lambda table: table.steps.name)
        for table in served:
            context.catalog.check_group(table, begin.group)
        self.held = SnapshotTables([])
        self._changes: dict[int, Changes] = {}
        is_trusted = request.connection.read_only is None
        entries = [self._enter(table, is_trusted) for table in served]
        self._view = context.snapshots.open(entries, is_trusted)
        self._last_part: tuple[int, Future[Reply]] | None = None
        self._verdict = Future[_Verdict]()
        self._writer: Future[None] | None = None
        self._holding = served if begin.shards > 1 else []
        context.barrier.block(self._holding)
        if self._holding:
            context.loop.call_later(_HOLD_SECONDS, self._let_go)

    def rewind(self, request: Request) -> Reply:
        """Has the save read some tables as they were before their last step, which others lack."""
        try:
            for position in decode(request.body, Rewind).tables:
                if position >= len(self.held.tables) or not self.held.tables[position].undoable:
                    raise error(Code.BAD_REQUEST, f"the save cannot rewind table {position}")
                self._rewind(position)
        finally:
            self._let_go()
        return self.held

    def compare(self, request: Request) -> Reply:
        self._let_go()
        self._check_whole()
        count_rows(request.body, 16)
        keys, fingerprints = np.frombuffer(request.body, np.uint64).reshape(2, -1)
        self._view.compare(position_in(self.held.tables, request), keys, fingerprints)
        return b""

    def get_part(self, request: Request) -> Reply:
        """Of the one table that its frame names."""

        async def part(position: int) -> Reply:
            found = await self._view.next_part(position)
            return found[1].data if found else b""

        self._let_go()
        self._check_whole()
        self.context.respond_later(request, part(position_in(self.held.tables, request)))
        return None

    def next_part(self, request: Request) -> Reply:
        number = decode(request.body, NextPart).number
        self._let_go()
        if not self.is_patient:
            self._check_whole()
        if not self.is_patient or self._last_part is None or self._last_part[0] != number:
            self._last_part = number, self.context.tasks.start(next_part_of(self._view))
        self._last_part[1].add_done_callback(lambda outcome: request.respond(outcome.result))
        return None

    def digest(self, request: Request) -> Reply:
        self._let_go()
        self.is_patient = True  # The client has nothing to say until it is answered.
        self.context.respond_later(request, self._view.digest())
        return None

    def write_share(self, request: Request) -> Reply:
        self._let_go()
        wanted, entries = decode(request.body, ShareRequest), self._view.entries
        directory = self.context.directory(wanted.name)
        skips = wanted.skipped or [0] * len(wanted.clocks)
        is_whole = len(wanted.clocks) == len(skips) == len(entries)
        is_whole = is_whole and not (self.begin.base or self.begin.is_listing)
        if wanted.id is None or self._writer is not None or not is_whole:
            raise error(Code.BAD_REQUEST, "a share is written once, with an id and all the clocks")
        for position, (clock, skipped) in enumerate(zip(wanted.clocks, skips, strict=True)):
            own = self.held.tables[position]
            applied, highest = max(clock - skipped, own.clock - own.skipped), max(clock, own.clock)
            self._view.set_clock(position, highest, highest - applied)
        manifest = Manifest(wanted.id, [], self.begin.shard, self.begin.shards)
        self._start_work()
        self._writer = self.context.tasks.start(self._write(directory, manifest))
        self._writer.add_done_callback(lambda outcome: self._finish_work(outcome.exception()))
        return b""

    def publish(self, request: Request, on_success: Callable[[], object]) -> Reply:
        def answer(outcome: Future[None]) -> Reply:
            outcome.result()
            on_success()
            return b""

        self._check_ready()
        if self._writer is None or self._writer.done():
            raise error(Code.BAD_REQUEST, "no share is waiting to be published")
        self._writer.add_done_callback(lambda outcome: request.respond(partial(answer, outcome)))
        self._decide(_Verdict.PUBLISH)
        return None

    def end(self, published: bool, then: Callable[[], object]) -> None:
        self.ended, self._last_part = True, None
        self._let_go()
        self._view.close()
        if self._writer is None:
            then()
        else:
            self._writer.add_done_callback(lambda _: then())
            self._decide(_Verdict.KEEP if published else _Verdict.DISCARD)

    def _enter(self, table: ServedTable, is_trusted: bool) -> Entry:
        begin, stored, report = self.begin, as_stored(table), table.steps.report()
        since = stored.store.changes_since.get(begin.base or "")
        since = None if since is None or since.is_lost else since
        snapshot = Snapshot(stored.store, begin.is_listing, since)
        # An entry that expires changes with nobody to see it, so such a table is always compared.
        if begin.id is not None and is_trusted and stored.settings.evict_after is None:
            self._changes[len(self.held.tables)] = _track(stored.store, begin.id, begin.base)
        self.held.tables.append(
            TableState(
                stored.name,
                stored.settings.to_json(),
                stored.clock - stored.skipped * (not begin.counts_skips),
                stored.store.rows,
                not report.uneven,
                table.load,
                stored.skipped * begin.counts_skips,
                report.undoable and begin.counts_skips,
                since is not None,
            )
        )
        return Entry(table, stored, snapshot)

    def _rewind(self, position: int) -> None:
        (served, stored, snapshot), state = self._view.entries[position], self.held.tables[position]
        standing = served.steps.repair_state
        is_same = served.store is stored.store and served.steps.clock == stored.clock
        if not standing.undo_session or not is_same or not self._holding:
            raise error(Code.INTERRUPTED, "a table was changed as the save began; try again")
        if not standing.undo_is_skip:
            snapshot.rewind()
            if position in self._changes:
                self._changes[position].add_last_step()
        state.clock, state.skipped = state.clock - 1, state.skipped - standing.undo_is_skip
        state.rows, state.undoable = snapshot.rows, False

    def _let_go(self) -> None:
        holding, self._holding = self._holding, []
        self.context.barrier.unblock(holding)

    def _check_whole(self) -> None:
        if self.context.catalog.is_copy:
            cause = self.connection.read_only
            raise error(
                Code.READ_ONLY, f"saves and `export --all` need the optimizers' slots, and {cause}"
            )

    def _decide(self, verdict: _Verdict) -> None:
        if not self._verdict.done():
            self._verdict.set_result(verdict)

    async def _write(self, directory: Path, manifest: Manifest) -> None:
        def conclude(verdict: _Verdict) -> None:
            with draft:
                if verdict is not _Verdict.DISCARD:
                    draft.keep()
                if verdict is _Verdict.PUBLISH:
                    draft.publish()

        draft = await self._view.write(directory, manifest, self._advance)
        self._finish_work()
        verdict = await outcome_of(self._verdict)
        await self.context.tasks.in_background(partial(conclude, verdict))


async def next_part_of(view: View) -> Reply:
    found = await view.next_part()
    return Tagged(found[0], found[1].data) if found else b""


def _track(store: NativeStore, checkpoint_id: str, base: str | None) -> Changes:
    """It keeps one earlier list too: the base's, or else the last, in case this save fails."""
    known = store.changes_since
    kept = base if base in known else next(reversed(known), None)
    for earlier in [each for each in known if each != kept or each == checkpoint_id]:
        known.pop(earlier).close()
    known[checkpoint_id] = changes = Changes(store, _DELTA_SHARE)
    return changes
