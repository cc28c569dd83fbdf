"""The tables of a read-only server, which have weights and no slots."""

import contextlib
import time

import xxhash

from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.checkpoint._columns import weights_of
from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._share import read_ahead
from stepwire.checkpoint._transfer_messages import ChangeSet, Load
from stepwire.log._changes import Dropped
from stepwire.server.shard._served_table import TABLE_POSITION_BITS
from stepwire.server.shard._shard import Shard
from stepwire.server.snapshots._installer import Installer
from stepwire.wire._stats_messages import Following


class Replica:
    """A leader's change set is staged part by part, and then shows in one turn of the loop."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._installer: Installer | None = None
        self._dropped: set[int] = set()
        self._lag_steps, self._began_at, self._current_at = 0, 0.0, time.monotonic()

    def lag(self, leader: str) -> Following:
        return Following(leader, self._lag_steps, time.monotonic() - self._current_at)

    def begin(self, changes: ChangeSet, is_first: bool) -> None:
        """A first set has every table that the leader has."""
        self.abandon()
        clocks = {table.id: table.steps.clock for table in self._shard.catalog.tables}
        self._lag_steps = max(
            [0, *(each.clock - clocks.get(each.id, 0) for each in changes.tables)]
        )
        self._began_at, self._dropped = time.monotonic(), set(changes.dropped)
        if is_first:
            self._dropped |= clocks.keys() - {table.id for table in changes.tables}
        load = Load(changes.shard, changes.shards, "", changes.tables)
        self._installer = Installer(self._shard, 0, load)

    def add(self, position: int, data: bytes) -> None:
        assert self._installer is not None
        self._installer.add(position, data)

    def commit(self) -> None:
        assert self._installer is not None
        for table in self._shard.catalog.tables:
            if table.id in self._dropped:
                self._shard.apply(Dropped(table.id))
        self._installer.swap()
        self._current_at = self._began_at

    def abandon(self) -> None:
        if self._installer is not None:
            self._installer.close()

    def load(self, checkpoint: Checkpoint) -> None:
        """The tables' ids follow from the checkpoint's, so that handles outlast a restart."""
        mark = 1 + (xxhash.xxh3_64_intdigest(checkpoint.id.encode()) >> 2 + TABLE_POSITION_BITS)
        tables = [LiveTable.to_load(saved) for saved in checkpoint.tables.values()]
        for position, table in enumerate(tables):
            table.id = mark << TABLE_POSITION_BITS | position
        with contextlib.closing(Installer(self._shard, 0, Load(0, 1, "", tables))) as installer:
            for position, saved in enumerate(checkpoint.tables.values()):
                installer.add_all(position, map(weights_of, read_ahead(saved.files)))
            installer.swap()
