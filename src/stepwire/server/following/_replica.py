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
from stepwire.server.shard._loads import has_same_layout
from stepwire.server.shard._served_table import TABLE_POSITION_BITS
from stepwire.server.shard._shard import Shard
from stepwire.server.snapshots._installer import Installer
from stepwire.store._store import Store
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._stats_messages import Following, Stoppage


class Replica:
    """A leader's change set is staged part by part, and then shows in one turn of the loop.

    Whatever could refuse a set is checked before any table changes, so the last whole state stays.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._installer: Installer | None = None
        self._dropped: list[int] = []
        self._delta_bytes = 0
        self.stopped: Stoppage | None = None
        self._lag_steps, self._began_at, self._current_at = 0, 0.0, time.monotonic()

    def lag(self, leader: str) -> Following:
        return Following(leader, self._lag_steps, time.monotonic() - self._current_at, self.stopped)

    def tables(self) -> list[LiveTable]:
        return [table.describe() for table in self._shard.catalog.tables]

    def begin(self, changes: ChangeSet) -> None:
        catalog, self._began_at, self._delta_bytes = self._shard.catalog, time.monotonic(), 0
        served = catalog.by_name
        self._lag_steps, gone = 0, served.keys() & changes.dropped
        for table in changes.tables:
            copy = served.get(table.name)
            self._lag_steps = max(self._lag_steps, table.clock - (copy.steps.clock if copy else 0))
            if copy and not has_same_layout(copy.settings, table.settings):
                gone.add(table.name)  # Handles of the old table would not fit the new one.
        self._dropped = [served[name].id for name in sorted(gone)]
        if len(gone) < len(served) and catalog.place != (changes.shard, changes.shards):
            raise error(
                Code.SHARD_MISMATCH,
                f"the leader is shard {changes.shard} of {changes.shards} now, and this is a copy "
                f"of shard {catalog.place[0]} of {catalog.place[1]}; start new followers",
            )
        load = Load(changes.shard, changes.shards, "", changes.tables)
        self._installer = Installer(self._shard, 0, load)
        self._check_room(changes.tables, gone)

    def _check_room(self, tables: list[LiveTable], gone: set[str]) -> None:
        """`max_memory` is for what is served. A copy may pass it until the old rows have gone."""
        catalog, wanted = self._shard.catalog, 0
        catalog.storage.lift_stored_limit()
        for table, staged in zip(tables, catalog.loads[0].contents, strict=True):
            store = staged if isinstance(staged, Store) else catalog.by_name[table.name].store
            wanted += store.bytes_for(table.rows)
        replaced = gone | {table.name for table in tables if not table.delta}
        freed = sum(catalog.by_name[name].store.bytes for name in replaced & catalog.by_name.keys())
        fits = catalog.storage.allows(max(wanted - freed, 0))
        if not (fits and catalog.storage.has_scratch_for(wanted)):
            raise _no_room(f"its leader's tables need at least {wanted:,} more bytes")

    def add(self, position: int, data: bytes) -> None:
        assert self._installer is not None
        self._installer.add(position, data)
        self._delta_bytes += len(data) if self._installer.tables[position].delta else 0
        if not self._shard.catalog.storage.has_scratch_for(self._delta_bytes):
            raise _no_room(f"one set of changes takes over {self._delta_bytes:,} bytes")

    def commit(self, leaders_stoppage: Stoppage | None) -> None:
        assert self._installer is not None
        for table_id in self._dropped:
            self._shard.apply(Dropped(table_id))
        self._installer.swap()
        self.stopped = leaders_stoppage
        if leaders_stoppage is None:
            self._current_at = self._began_at

    def stop(self, why: Stoppage) -> None:
        """Gives up the set that is staged, if there is one."""
        self.stopped = why
        if self._installer is not None:
            self._installer.close()

    def load(self, checkpoint: Checkpoint) -> None:
        """The tables' ids follow from the checkpoint's, so that handles outlast a restart."""
        mark = 1 + (xxhash.xxh3_64_intdigest(checkpoint.id.encode()) >> 2 + TABLE_POSITION_BITS)
        tables = [LiveTable.of([saved]) for saved in checkpoint.tables.values()]
        for position, table in enumerate(tables):
            table.id = mark << TABLE_POSITION_BITS | position
        with contextlib.closing(Installer(self._shard, 0, Load(0, 1, "", tables))) as installer:
            for position, saved in enumerate(checkpoint.tables.values()):
                installer.add_all(position, map(weights_of, read_ahead(saved.files)))
            installer.swap()


def _no_room(cause: str) -> StepwireError:
    return error(
        Code.OUT_OF_MEMORY,
        f"{cause}, which this follower has no room for; start one with more max_memory",
    )
