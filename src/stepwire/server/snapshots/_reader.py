"""Snapshots of a server's tables, read at a pace that leaves most of the loop to training."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwire.checkpoint._columns import digest
from stepwire.checkpoint._draft import Draft
from stepwire.checkpoint._manifest import Manifest, TableEntry
from stepwire.checkpoint._part import Part
from stepwire.checkpoint._snapshot import Snapshot
from stepwire.checkpoint._tables import StoredTable
from stepwire.server.net._loop import Loop
from stepwire.server.net._tasks import Tasks, outcome_of
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._write_barrier import WriteBarrier
from stepwire.store._native import NativeStorage
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Digest

log = logging.getLogger("stepwire")

# Writers wait this long for a reader that does not read, and it is then given up.
PATIENCE_SECONDS = 5.0
# While steps come, a reader rests so many times as long as its last part took. That leaves room for
# the threads or processes that then write the part, too.
_REST_FACTOR = 6
# A smaller part is quicker than a timer.
_PACED_BYTES_MIN = 256 << 10
# A table with this much aside is read before its turn.
_URGENT_BYTES = 1 << 20

_Keys = NDArray[np.uint64]


class Entry(NamedTuple):
    served: ServedTable
    stored: StoredTable  # This has the clock of the snapshot.
    snapshot: Snapshot


class View:
    """Some tables at one moment. Unless it `holds_writers`, it is given up at the bound."""

    def __init__(
        self, owner: "Snapshots", entries: list[Entry], holds_writers: bool, rest_factor: float
    ) -> None:
        self.entries, self.holds_writers, self.read_at = entries, holds_writers, time.monotonic()
        self._owner, self._rest_factor = owner, rest_factor
        self._unread: dict[int, None] = dict.fromkeys(range(len(entries)))
        self._steps_seen = -1
        self.rest_until = self._owed_rest = 0.0
        self.rests_at_end = False
        """It is then soon read, and steps have the less to copy aside."""
        self._why_ended: str | None = None

    @property
    def pre_image_bytes(self) -> int:
        return sum(self.entries[position].snapshot.pre_image_bytes for position in self._unread)

    @property
    def is_read(self) -> bool:
        return not self._unread

    def check_open(self) -> None:
        if self._why_ended is not None:
            raise error(Code.INTERRUPTED, self._why_ended)

    async def next_part(self, only: int | None = None) -> tuple[int, Part] | None:
        """With its table's position. It is None after the last of all, or of that one table."""
        while True:
            await self.rest()
            self.check_open()
            if not self._unread or (only is not None and only not in self._unread):
                return None
            position = self._most_urgent() if only is None else only
            if (part := self._read(position)) is not None:
                return position, part
            if position in self._unread:
                await outcome_of(self._owner.tasks.alarm(0))

    async def rest(self) -> None:
        while (until := self.rest_until) > time.monotonic() and not self._owner.is_pressed:
            await outcome_of(self._owner.tasks.alarm(until - time.monotonic()))
            if until == self.rest_until:
                return

    def close(self, why: str = "the save was given up") -> None:
        self._why_ended = self._why_ended or why
        for entry in self.entries:
            entry.snapshot.close()
        self._owner.forget(self)

    async def digest(self) -> Digest:
        high = low = 0
        try:
            while found := await self.next_part():
                part = found[1]
                if len(part.data) < _PACED_BYTES_MIN:
                    sums = digest(part)
                else:
                    sums = await self._owner.tasks.in_background(partial(digest, part))
                high, low = high + sums[0], low + sums[1]
        finally:
            self.close()
        return Digest(high % 2**64, low % 2**64)

    async def write(
        self, path: Path, manifest: Manifest, on_rows: Callable[[int], object] = lambda _: None
    ) -> Draft:
        """Returns a sealed share, which the caller closes. It lists the tables in `manifest`."""
        background = self._owner.tasks.in_background
        try:
            self.check_open()
            manifest.tables = [
                TableEntry(
                    each.name, each.settings, each.clock, snapshot.rows, skipped=each.skipped
                )
                for _, each, snapshot in self.entries
            ]
            draft = await background(lambda: Draft(path, manifest.id))
            try:
                while found := await self.next_part():
                    table, part = manifest.tables[found[0]], found[1]
                    await background(partial(draft.add, table, part))
                    on_rows(len(part.keys))
                await background(lambda: draft.seal(manifest))
            except Exception:
                await background(draft.close)
                raise
            except GeneratorExit:
                draft.close()
                raise
        finally:
            self.close()
        return draft

    def compare(self, position: int, keys: _Keys, fingerprints: _Keys) -> None:
        self.check_open()
        self.entries[position].snapshot.compare(keys, fingerprints)

    def set_clock(self, position: int, clock: int, skipped: int) -> None:
        entry = self.entries[position]
        stored = dataclasses.replace(entry.stored, clock=clock, skipped=skipped)
        self.entries[position] = entry._replace(stored=stored)

    def _most_urgent(self) -> int:
        if not self._owner.is_pressed and self._owner.storage.snapshot_bytes < _URGENT_BYTES:
            return next(iter(self._unread))
        fullest = max(self._unread, key=lambda each: self.entries[each].snapshot.pre_image_bytes)
        is_urgent = self.entries[fullest].snapshot.pre_image_bytes >= _URGENT_BYTES
        return fullest if is_urgent or self._owner.is_pressed else next(iter(self._unread))

    def _read(self, position: int) -> Part | None:
        snapshot, began = self.entries[position].snapshot, time.monotonic()
        part = snapshot.read()
        self.read_at = time.monotonic()
        if snapshot.is_finished:
            del self._unread[position]
        steps, self._steps_seen = self._steps_seen, self._owner.storage.steps
        is_long = len(part.data) >= _PACED_BYTES_MIN if part else not snapshot.is_finished
        if is_long and steps != self._steps_seen:
            self._owed_rest += self._rest_factor * (self.read_at - began)
        if self._owed_rest and (self.is_read or not self.rests_at_end):
            self.rest_until, self._owed_rest = self.read_at + self._owed_rest, 0.0
        if self._owner.is_pressed:
            self._owner.review()
        return part


class Snapshots:
    """For the loop's thread. It keeps the rows that were copied aside within their bound."""

    def __init__(
        self, loop: Loop, tasks: Tasks, barrier: WriteBarrier, storage: NativeStorage
    ) -> None:
        self.tasks, self.storage = tasks, storage
        self._loop, self._barrier = loop, barrier
        self._views: dict[View, None] = {}
        self._blocked: list[ServedTable] = []
        self._blocked_at = 0.0
        self.on_news: dict[Callable[[], object], None] = {}
        """Each is called once, at a change of the catalog or of a table that was asked for news."""

    @property
    def is_pressed(self) -> bool:
        return bool(self._blocked)

    def open(
        self,
        entries: Sequence[Entry],
        holds_writers: bool = True,
        rest_factor: float = _REST_FACTOR,
    ) -> View:
        self._views[view := View(self, list(entries), holds_writers, rest_factor)] = None
        return view

    def forget(self, view: View) -> None:
        self._views.pop(view, None)
        if self._blocked:
            self._loop.post(self.review)

    def hear_news(self) -> None:
        self.wake_listeners()
        self.review()

    def wake_listeners(self) -> None:
        listeners, self.on_news = self.on_news, {}
        for listener in listeners:
            listener()

    def review(self) -> None:
        """Has the writers wait for as long as the copies are over their bound."""
        now = time.monotonic()
        for view in sorted(self._views, key=lambda each: each.holds_writers):
            has_stopped = (
                self._blocked and now - max(view.read_at, self._blocked_at) >= PATIENCE_SECONDS
            )
            may_go = has_stopped or not view.holds_writers
            if may_go and self.storage.is_full_of_pre_images and view.pre_image_bytes:
                log.warning("gave up a snapshot whose reader did not keep up with training")
                view.close(
                    "the server gave this snapshot up, as too many rows changed while it was not "
                    "being read; read it faster, or give the server more max_memory"
                )
        if not self.storage.is_full_of_pre_images:
            blocked, self._blocked = self._blocked, []
            self._barrier.unblock(blocked)
            return
        held = {
            e.served for view in self._views for e in view.entries if e.snapshot.pre_image_bytes
        }
        if not self._blocked:
            self._blocked_at = now
            self._loop.call_later(PATIENCE_SECONDS / 4, self._keep_watch)
        self._barrier.block(more := list(held.difference(self._blocked)))
        self._blocked += more

    def _keep_watch(self) -> None:
        began = self._blocked_at
        self.review()
        if self._blocked and self._blocked_at == began:
            self._loop.call_later(PATIENCE_SECONDS / 4, self._keep_watch)
