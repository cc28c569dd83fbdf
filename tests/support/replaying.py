"""A shard with one table and no server, which takes steps as it would from its log."""

from stepwire.coordinator._events import Started, Stepped, SteppedTable
from stepwire.coordinator._steps import Workspace
from stepwire.log._changes import Created, Frozen, Happened, Settled
from stepwire.server.shard._shard import Shard
from stepwire.store._native import NativeStorage
from stepwire.wire._messages import Settle, Target, Terms


class Replaying:
    def __init__(self, name, settings):
        self.storage = NativeStorage(None)
        self._shard = Shard(self.storage, Workspace(1 << 20))
        self._shard.apply(Created(1, name, settings, "", 0, 2))
        self._shard.apply(Happened(1, Started(7, 1, settings.dim, 0, 1, -1, Terms(1), [])))
        self._table = self._shard.catalog.with_id(1)
        self.store = self._table.store

    @property
    def clock(self):
        return self._table.steps.clock

    def step(self, keys, sums, rate, is_undoable=False):
        """The step is taken even if it overflows."""
        part = SteppedTable(1, self.clock, len(keys), sums.shape[1], rate, False, is_undoable)
        stepped = Stepped(1, 7, self.clock, 1, 0, 1, False, [part])
        self._shard.apply(stepped, keys.tobytes() + sums.tobytes())

    def undo(self):
        self._shard.apply(Frozen([self._table.name], 1))
        self._shard.apply(Settled(Settle(1, [Target(self._table.name, self.clock - 1)], True)))
