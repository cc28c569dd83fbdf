"""Stages tables beside a shard's, and then has them all take their place in one change.

Loads, restores, recovery, followers and served checkpoints all install through an `Installer`.
"""

from collections.abc import Iterable

from stepwire.checkpoint._part import Part
from stepwire.checkpoint._transfer_messages import Load
from stepwire.log._changes import Dropped, Happened, LoadBegan, LoadEnded, LoadPart
from stepwire.server.shard._loads import LOADED
from stepwire.server.shard._shard import Shard


class Installer:
    """Always close() an installer, which gives up whatever has not been swapped in.

    A table keeps the id that it has on the shard. A new one gets the id of its description, if that
    is given and vacant. Its `load` is likewise that of its description, or else `load`.
    """

    def __init__(self, shard: Shard, load: int, request: Load) -> None:
        shard.apply(LoadBegan(load, request))
        self.tables = request.tables
        self._shard, self._load, self._is_staged = shard, load, True

    def add(self, position: int, data: bytes) -> None:
        """Stages a part. After a failure the installer must not swap."""
        self._shard.apply(LoadPart(self._load, position), data)

    def add_all(self, position: int, parts: Iterable[Part]) -> None:
        for part in parts:
            self.add(position, part.data)

    def discard_old(self) -> None:
        """Drops the tables that are to be replaced. The swap brings them back under their ids."""
        served = self._shard.catalog.by_name
        for table in [served[each.name] for each in self.tables if each.name in served]:
            if table.lead.steps.session:
                self._shard.apply(Happened(table.lead.id, LOADED))
            self._shard.apply(Dropped(table.id))

    def swap(self) -> None:
        catalog, ids = self._shard.catalog, {}
        discarded = {name: each.id for name, each in catalog.loads[self._load].discarded.items()}
        for table in self.tables:
            name, wanted = table.name, table.id or discarded.get(table.name)
            if name in catalog.by_name:
                ids[name] = catalog.by_name[name].id
            elif wanted and catalog.is_vacant(wanted):
                ids[name] = wanted
        unused = catalog.unused_ids(set(ids.values()))
        listed = [ids.get(table.name) or next(unused) for table in self.tables]
        self._shard.apply(LoadEnded(self._load, listed))
        self._is_staged = False

    def close(self) -> None:
        if self._is_staged:
            self._shard.apply(LoadEnded(self._load, None))
        self._is_staged = False
