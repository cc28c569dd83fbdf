"""Keeps the pre-images of all readers within their bound, by having writers wait or readers go."""

import logging
import time
from collections.abc import Set
from dataclasses import dataclass, field
from functools import partial

from stepwire.checkpoint._snapshot import Snapshot
from stepwire.server.net._scheduler import Scheduler
from stepwire.server.net._tasks import Tasks
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._write_barrier import WriteBarrier
from stepwire.store._store import PRE_IMAGE_BYTES_MAX, Storage

log = logging.getLogger("stepwire")

# Over the bound, a reader that makes no progress for this long is given up.
PATIENCE_SECONDS = 5.0


@dataclass(eq=False)
class Reading:
    """What the bound knows of one reader."""

    snapshots: dict[ServedTable, Snapshot]
    holds_writers: bool
    is_listing: bool
    """A listing goes at the pace of the program that reads it, which may be very slow."""
    read_at: float = field(default_factory=time.monotonic)
    heard_at: float = 0.0
    """The reader was last known to be at work then, though perhaps not on this shard."""
    why_ended: str | None = None

    def tables_with_pre_images(self) -> list[ServedTable]:
        return [table for table, snapshot in self.snapshots.items() if snapshot.pre_image_bytes]


class PreImageBound:
    """Over the bound, readers go without rest, and writers wait for saves.

    Listings and followers are not waited for, but may go on to fill the server's free memory. Then
    writers wait for those that may hold them, and the rest are given up.
    """

    def __init__(
        self, storage: Storage, barrier: WriteBarrier, scheduler: Scheduler, tasks: Tasks
    ) -> None:
        self.storage, self.tasks = storage, tasks
        self._scheduler, self._barrier = scheduler, barrier
        self._readings: dict[Reading, None] = {}
        self._blocked: list[ServedTable] = []
        self._reached_at: float | None = None

    @property
    def is_reached(self) -> bool:
        return self._reached_at is not None

    def add(self, reading: Reading) -> None:
        self._readings[reading] = None

    def end(self, reading: Reading, why: str) -> None:
        reading.why_ended = reading.why_ended or why
        for snapshot in reading.snapshots.values():
            snapshot.close()
        self._readings.pop(reading, None)
        if self.is_reached:
            self._scheduler.post(self.review)

    def give_up_listings_of(self, names: Set[str]) -> None:
        """Ends the readers that could keep these tables' old rows in memory for ever."""
        for reading in list(self._readings):
            is_unpaced = reading.is_listing or not reading.holds_writers
            if is_unpaced and any(table.name in names for table in reading.snapshots):
                self.end(reading, "a load with discard_old has taken its rows' memory; try again")

    def review(self) -> None:
        """Gives up the readers that have to go, and has the writers wait while they must."""
        storage, now = self.storage, time.monotonic()
        if storage.is_full_of_pre_images and self._reached_at is None:
            self._reached_at = now
            self._scheduler.call_later(PATIENCE_SECONDS / 4, partial(self._keep_watch, now))
        for reading in sorted(self._readings, key=lambda each: each.holds_writers):
            is_a_burden = storage.is_full_of_pre_images and reading.tables_with_pre_images()
            if is_a_burden and (why := self._why_to_give_up(reading, now)):
                log.warning("gave up a snapshot whose reader did not keep up with training")
                self.end(reading, f"the server gave this snapshot up, as {why}")
        if not storage.is_full_of_pre_images:
            self._reached_at = None
        if held := self._held_tables():
            self._barrier.block(more := list(held.difference(self._blocked)))
            self._blocked += more
        else:
            blocked, self._blocked = self._blocked, []
            self._barrier.unblock(blocked)

    def _why_to_give_up(self, reading: Reading, now: float) -> str | None:
        is_out_of_room = self.storage.is_out_of_room
        if is_out_of_room and not reading.holds_writers:
            return (
                "it has no room for the rows that changed before they were read; read it faster, "
                "or give the server more max_memory"
            )
        heard_at = 0.0 if is_out_of_room and reading.is_listing else reading.heard_at
        if now - max(reading.read_at, heard_at, self._reached_at or now) < PATIENCE_SECONDS:
            return None
        return (
            "too many rows changed while it was not being read; read it faster, or give the server "
            "more max_memory"
        )

    def _held_tables(self) -> set[ServedTable]:
        holders = [each for each in self._readings if each.holds_writers]
        if not self.storage.is_out_of_room:
            holders = [each for each in holders if not each.is_listing]
            sizes = (s.pre_image_bytes for each in holders for s in each.snapshots.values())
            if sum(sizes) <= PRE_IMAGE_BYTES_MAX:
                return set()
        return {table for each in holders for table in each.tables_with_pre_images()}

    def _keep_watch(self, reached_at: float) -> None:
        self.review()
        if self._reached_at == reached_at:
            self._scheduler.call_later(PATIENCE_SECONDS / 4, partial(self._keep_watch, reached_at))
