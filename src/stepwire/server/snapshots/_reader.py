"""Reads some tables as they were at one moment, at a pace that leaves most of the loop to steps.

Saves, shares, compaction, listings, digests and followers all read through a `Reader`.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from stepwire.checkpoint._columns import digest
from stepwire.checkpoint._draft import Draft
from stepwire.checkpoint._manifest import Manifest, TableEntry
from stepwire.checkpoint._part import Part
from stepwire.checkpoint._snapshot import ChangedKeys, Snapshot
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.snapshots._pre_images import PreImageBound, Reading
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Digest

# While steps come, a reader rests so many times as long as its last part took. That leaves room for
# the threads or processes that then write the part, too.
_REST_FACTOR = 6
# Under heavy training a follower's reader rests longer. Changes coalesce meanwhile.
_FOLLOWER_REST_FACTOR = 24
# The rest after gigabytes of changes would otherwise leave a follower minutes behind.
_REST_SECONDS_MAX = 10.0
# A smaller part is quicker than a timer.
_PACED_BYTES_MIN = 256 << 10
# A table with so many bytes of pre-images is read before its turn.
_URGENT_BYTES = 1 << 20


class Reader:
    """`tables` describes the tables as they were when the reader was made. Always close() it.

    A table that is in `since` is read as a delta of those keys. A reader that is `for_follower`
    starts each such list afresh. `PreImageBound` says what `holds_writers` and `is_listing` mean.
    """

    def __init__(
        self,
        bound: PreImageBound,
        tables: Sequence[ServedTable],
        *,
        weights_only: bool = False,
        since: Mapping[ServedTable, ChangedKeys] | None = None,
        holds_writers: bool = True,
        is_listing: bool = False,
        for_follower: bool = False,
    ) -> None:
        self._bound, self._served, since = bound, list(tables), since or {}
        self._stores = [table.store for table in tables]
        self.tables = [table.describe() for table in tables]
        for table, description in zip(tables, self.tables, strict=True):
            description.delta = table in since
        self._snapshots = [
            Snapshot(table.store, weights_only, since.get(table), for_follower and table in since)
            for table in tables
        ]
        by_table = dict(zip(tables, self._snapshots, strict=True))
        self._reading = Reading(by_table, holds_writers, is_listing)
        self._unread: dict[int, None] = dict.fromkeys(range(len(tables)))
        self._rest_factor = _FOLLOWER_REST_FACTOR if for_follower else _REST_FACTOR
        # A follower's delta is read in one go, so that steps leave fewer pre-images.
        self._rests_at_end = for_follower and len(since) == len(tables)
        self._steps_seen, self._rest_until, self._owed_rest = -1, 0.0, 0.0
        bound.add(self._reading)

    @property
    def is_read(self) -> bool:
        return not self._unread

    @property
    def keeps_old_rows(self) -> bool:
        """Whether a table that it has yet to read has been dropped or replaced."""
        return any(self._snapshots[position].keeps_old_rows for position in self._unread)

    def check_open(self) -> None:
        if self._reading.why_ended is not None:
            raise error(Code.INTERRUPTED, self._reading.why_ended)

    def note_progress(self) -> None:
        self._reading.heard_at = time.monotonic()

    def close(self) -> None:
        self._bound.end(self._reading, "the save was given up")

    def rewind(self, position: int) -> bool:
        """Reads a table as it was before its last step. False if that step had skipped it."""
        served, table = self._served[position], self.tables[position]
        repair = served.steps.repair_state
        is_same = served.store is self._stores[position] and repair.history == table.history
        if not is_same or not repair.undo_session:
            raise error(Code.INTERRUPTED, "a table was changed as the save began; try again")
        if was_skip := repair.undo_is_skip:
            table.skipped -= 1
        else:
            self._snapshots[position].rewind()
        table.clock, table.rows = table.clock - 1, self._snapshots[position].rows
        table.history, table.stamp = repair.undone_history, repair.undone_stamp
        table.undoable = False
        return not was_skip

    def compare(self, position: int, keys_and_fingerprints: bytes) -> None:
        """Makes a table's parts a delta of a base that has these entries."""
        self.check_open()
        keys, fingerprints = np.frombuffer(keys_and_fingerprints, np.uint64).reshape(2, -1)
        self._snapshots[position].compare(keys, fingerprints)
        self.note_progress()

    async def next_part(self) -> tuple[int, Part] | None:
        """Returns a table's position and a part of that table, or None after the last part."""
        while True:
            await self.rest()
            self.check_open()
            if not self._unread:
                return None
            if (part := self._read(position := self._most_urgent())) is not None:
                return position, part
            if position in self._unread:
                await self._bound.tasks.sleep(0)

    async def rest(self) -> None:
        while (until := self._rest_until) > time.monotonic() and not self._bound.is_reached:
            await self._bound.tasks.sleep(until - time.monotonic())
            if until == self._rest_until:
                return

    async def digest(self) -> Digest:
        high = low = 0
        try:
            while found := await self.next_part():
                part = found[1]
                if len(part.data) < _PACED_BYTES_MIN:
                    sums = digest(part)
                else:
                    sums = await self._bound.tasks.in_background(partial(digest, part))
                high, low = high + sums[0], low + sums[1]
        finally:
            self.close()
        return Digest(high % 2**64, low % 2**64)

    async def write(
        self, path: Path, manifest: Manifest, on_rows: Callable[[int], object] = lambda _: None
    ) -> Draft:
        """Lists the tables in `manifest`, and returns a sealed share, which the caller closes."""
        background = self._bound.tasks.in_background
        try:
            self.check_open()
            manifest.tables = [TableEntry.of([table]) for table in self.tables]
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

    def _most_urgent(self) -> int:
        first, is_pressed = next(iter(self._unread)), self._bound.is_reached
        if not is_pressed and self._bound.storage.snapshot_bytes < _URGENT_BYTES:
            return first
        fullest = max(self._unread, key=lambda each: self._snapshots[each].pre_image_bytes)
        is_urgent = is_pressed or self._snapshots[fullest].pre_image_bytes >= _URGENT_BYTES
        return fullest if is_urgent else first

    def _read(self, position: int) -> Part | None:
        snapshot, began = self._snapshots[position], time.monotonic()
        part = snapshot.read()
        now = self._reading.read_at = time.monotonic()
        if snapshot.is_finished:
            del self._unread[position]
        steps, self._steps_seen = self._steps_seen, self._bound.storage.steps
        is_long = len(part.data) >= _PACED_BYTES_MIN if part else not snapshot.is_finished
        if is_long and steps != self._steps_seen:
            self._owed_rest += self._rest_factor * (now - began)
        if self._owed_rest and (self.is_read or not self._rests_at_end):
            self._rest_until, self._owed_rest = now + min(self._owed_rest, _REST_SECONDS_MAX), 0.0
        if self._bound.is_reached:
            self._bound.review()
        return part
