"""A save on the server: a snapshot goes to the client in parts, or to a share under `data_dir`."""

import enum
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from stepwire.checkpoint._manifest import Manifest
from stepwire.checkpoint._snapshot import ChangedKeys
from stepwire.checkpoint._transfer_messages import (
    NextPart,
    Rewind,
    Save,
    ShareRequest,
    SnapshotTables,
)
from stepwire.server.net._request import Reply, Request
from stepwire.server.net._tasks import outcome_of
from stepwire.server.requests._context import ServerContext
from stepwire.server.requests._served_transfer import ServedTransfer, next_part_of, position_in
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._table_changes import count_rows
from stepwire.server.snapshots._reader import Reader
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import decode

# A shard holds its steps until the client has heard from all the others, or for this long.
_HOLD_SECONDS = 1.0
# With more of a table changed than this, a delta gains little by knowing which rows.
_DELTA_FRACTION = 0.25


class _Verdict(enum.Enum):
    PUBLISH = enum.auto()
    KEEP = enum.auto()
    DISCARD = enum.auto()


class SaveTransfer(ServedTransfer):
    def __init__(self, context: ServerContext, request: Request) -> None:
        super().__init__(context, request)
        self.wanted = wanted = decode(request.body, Save)
        self.is_patient = wanted.is_listing
        context.catalog.check_place(wanted.shard, wanted.shards)
        served = context.catalog.by_name
        names = served if wanted.only is None else served.keys() & wanted.only
        tables = [served[name] for name in sorted(names)]
        for table in tables:
            context.catalog.check_group(table, wanted.group)
        known = {table: table.changed_since.get(wanted.base or "") for table in tables}
        is_trusted = request.connection.read_only is None
        self._reader = Reader(
            context.pre_images,
            tables,
            weights_only=wanted.is_listing,
            since={table: keys for table, keys in known.items() if keys and not keys.is_lost},
            holds_writers=is_trusted,
            is_listing=wanted.is_listing,
        )
        self._changed = {
            position: _track(table, wanted.id, wanted.base)
            for position, table in enumerate(tables)
            if wanted.id is not None and is_trusted
        }
        self._last_part: tuple[int, Future[Reply]] | None = None
        self._verdict = Future[_Verdict]()
        self._writer: Future[None] | None = None
        self._holding = tables if wanted.shards > 1 else []
        context.barrier.block(self._holding)
        if self._holding:
            context.scheduler.call_later(_HOLD_SECONDS, self._let_go)

    @property
    def tables(self) -> SnapshotTables:
        return SnapshotTables(self._reader.tables)

    @property
    def lists_old_rows(self) -> bool:
        """A listing of a table that has gone keeps its memory, so it must not be idle for long."""
        return self.wanted.is_listing and self._reader.keeps_old_rows

    def rewind(self, request: Request) -> Reply:
        """Has the save read some tables as they were before their last step, which others lack."""
        tables = self._reader.tables
        try:
            for position in decode(request.body, Rewind).tables:
                if position >= len(tables) or not tables[position].undoable:
                    raise error(Code.BAD_REQUEST, f"the save cannot rewind table {position}")
                if not self._holding:
                    raise error(
                        Code.INTERRUPTED, "a table was changed as the save began; try again"
                    )
                if self._reader.rewind(position) and position in self._changed:
                    self._changed[position].add_last_step()
        finally:
            self._let_go()
        return self.tables

    def progress(self, request: Request) -> Reply:
        self._reader.note_progress()  # The client is busy with the other shards, or with a part.
        return super().progress(request)

    def note_saved(self) -> None:
        for saved in self._reader.tables:
            table = self.context.catalog.by_id.get(saved.id)
            if table is not None and table.lineage.load == saved.load:
                table.saved_clock = max(table.saved_clock, min(saved.clock, table.steps.clock))

    def compare(self, request: Request) -> Reply:
        self._let_go()
        self._check_whole()
        count_rows(request.body, 16)
        self._reader.compare(position_in(self._reader.tables, request), request.body)
        return b""

    def next_part(self, request: Request) -> Reply:
        number = decode(request.body, NextPart).number
        self._let_go()
        if not self.is_patient:
            self._check_whole()
        if not self.is_patient or self._last_part is None or self._last_part[0] != number:
            self._last_part = number, self.context.tasks.start(next_part_of(self._reader))
        self._last_part[1].add_done_callback(lambda outcome: request.respond(outcome.result))
        return None

    def digest(self, request: Request) -> Reply:
        self._let_go()
        self.is_patient = True  # The client has nothing to say until it is answered.
        self.context.respond_later(request, self._reader.digest())
        return None

    def write_share(self, request: Request) -> Reply:
        self._let_go()
        share, tables = decode(request.body, ShareRequest), self._reader.tables
        directory = self.context.directory(share.name)
        is_whole = len(share.clocks) == len(share.skipped) == len(tables)
        is_whole = is_whole and not (self.wanted.base or self.wanted.is_listing)
        if share.id is None or self._writer is not None or not is_whole:
            raise error(Code.BAD_REQUEST, "a share is written once, with an id and all the clocks")
        for table, clock, skipped in zip(tables, share.clocks, share.skipped, strict=True):
            applied = max(clock - skipped, table.clock - table.skipped)
            table.clock = max(clock, table.clock)
            table.skipped = table.clock - applied
        manifest = Manifest(share.id, [], self.wanted.shard, self.wanted.shards)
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
        self._writer.add_done_callback(lambda outcome: request.respond(answer, outcome))
        self._decide(_Verdict.PUBLISH)
        return None

    def end(self, published: bool, then: Callable[[], object]) -> None:
        self.ended, self._last_part = True, None
        self._let_go()
        self._reader.close()
        if self._writer is None:
            then()
        else:
            self._writer.add_done_callback(lambda _: then())
            self._decide(_Verdict.KEEP if published else _Verdict.DISCARD)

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

        draft = await self._reader.write(directory, manifest, self._advance)
        self._finish_work()
        verdict = await outcome_of(self._verdict)
        await self.context.tasks.in_background(partial(conclude, verdict))


def _track(table: ServedTable, checkpoint_id: str, base: str | None) -> ChangedKeys:
    """One earlier list stays too: the base's, or else the last, in case this save fails."""
    known = table.changed_since
    kept = base if base in known else next(reversed(known), None)
    for earlier in [each for each in known if each != kept or each == checkpoint_id]:
        known.pop(earlier).close()
    known[checkpoint_id] = changed = ChangedKeys(table.store, _DELTA_FRACTION)
    return changed
