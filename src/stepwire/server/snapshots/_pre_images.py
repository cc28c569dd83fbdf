"""Keeps the pre-images of all readers within their bound, by having writers wait or readers go."""

import logging
import time
from dataclasses import dataclass, field

from stepwire.checkpoint._snapshot import Snapshot
from stepwire.server.net._scheduler import Scheduler
from stepwire.server.net._tasks import Tasks
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._write_barrier import WriteBarrier
from stepwire.store._store import Storage

log = logging.getLogger("stepwire")

# Writers wait this long for a reader that does not read, and the reader is then given up.
PATIENCE_SECONDS = 5.0


@dataclass(eq=False)
class Reading:
    """What the bound knows of one reader."""

    snapshots: dict[ServedTable, Snapshot]
    holds_writers: bool
    read_at: float = field(default_factory=time.monotonic)
    why_ended: str | None = None

    def tables_with_pre_images(self) -> list[ServedTable]:
        return [table for table, snapshot in self.snapshots.items() if snapshot.pre_image_bytes]


class PreImageBound:
    def __init__(
        self, storage: Storage, barrier: WriteBarrier, scheduler: Scheduler, tasks: Tasks
    ) -> None:
        self.storage, self.tasks = storage, tasks
        self._scheduler, self._barrier = scheduler, barrier
        self._readings: dict[Reading, None] = {}
        self._blocked: list[ServedTable] = []
        self._blocked_at = 0.0

    @property
    def is_reached(self) -> bool:
        return bool(self._blocked)

    def add(self, reading: Reading) -> None:
        self._readings[reading] = None

    def end(self, reading: Reading, why: str) -> None:
        reading.why_ended = reading.why_ended or why
        for snapshot in reading.snapshots.values():
            snapshot.close()
        self._readings.pop(reading, None)
        if self._blocked:
            self._scheduler.post(self.review)

    def review(self) -> None:
        """Has the writers wait for as long as the pre-images are over their bound."""
        now = time.monotonic()
        for reading in sorted(self._readings, key=lambda each: each.holds_writers):
            silent_seconds = now - max(reading.read_at, self._blocked_at)
            has_stopped = self.is_reached and silent_seconds >= PATIENCE_SECONDS
            may_go = has_stopped or not reading.holds_writers
            if may_go and self.storage.is_full_of_pre_images and reading.tables_with_pre_images():
                log.warning("gave up a snapshot whose reader did not keep up with training")
                self.end(
                    reading,
                    "the server gave this snapshot up, as too many rows changed while it was not "
                    "being read; read it faster, or give the server more max_memory",
                )
        if not self.storage.is_full_of_pre_images:
            blocked, self._blocked = self._blocked, []
            self._barrier.unblock(blocked)
            return
        held = {table for each in self._readings for table in each.tables_with_pre_images()}
        if not self._blocked:
            self._blocked_at = now
            self._scheduler.call_later(PATIENCE_SECONDS / 4, self._keep_watch)
        self._barrier.block(more := list(held.difference(self._blocked)))
        self._blocked += more

    def _keep_watch(self) -> None:
        began = self._blocked_at
        self.review()
        if self._blocked and self._blocked_at == began:
            self._scheduler.call_later(PATIENCE_SECONDS / 4, self._keep_watch)
