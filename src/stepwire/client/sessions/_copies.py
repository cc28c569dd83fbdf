"""A Geo rank's copies of rows, and what it has changed in them."""

import numpy as np
from numpy.typing import NDArray

from stepwire.client.sessions._local import LocalRows
from stepwire.store._native import NativeStorage, NativeStore
from stepwire.store._settings import DEFAULT_OPTIMIZER, Optimizer, TableSettings, Zeros

Keys = NDArray[np.uint64]
Floats = NDArray[np.float32]
_NO_KEYS: Keys = np.empty(0, np.uint64)


class Copies:
    """A copy is fresh from when it is fetched until the rank next sends its changes.

    A stale one is kept for the optimizer's slots, and is fetched again before it is used.
    """

    def __init__(self, settings: TableSettings) -> None:
        self._dim, self._optimizer = settings.dim, settings.optimizer
        self.rows = LocalRows(self._new_store(self._optimizer), self._dim)
        # `_bases` has the fresh copies as they were fetched, and `_fresh` has their keys.
        self._bases = LocalRows(self._new_store(DEFAULT_OPTIMIZER), self._dim)
        self._fresh = [_NO_KEYS]
        self.sent_keys = _NO_KEYS
        """The keys whose changes were last sent are fetched again along with the next need."""
        self.sent_steps = 0
        """How many of the steps that trained this table have had their changes sent."""

    def _new_store(self, optimizer: Optimizer) -> NativeStore:
        return NativeStorage(None).open("copies", TableSettings(self._dim, optimizer, Zeros()))

    def stale(self, keys: Keys) -> Keys:
        """The distinct keys that have no fresh copy."""
        return np.unique(keys[self._bases.lacks(keys)])

    def size_with(self, distinct: Keys) -> int:
        return self.rows.store.rows + int(self.rows.lacks(distinct).sum())

    def refresh(self, stale: Keys, rows: Floats) -> None:
        # Both additions are exact, and unlike an assignment they keep the slots.
        self.rows.store.assign(stale, rows, False)
        self.rows.add(stale, -self.rows.read(stale))
        self.rows.add(stale, rows)
        self._fresh.append(stale)
        self._bases.store.assign(stale, rows, True)
        self.sent_keys = _NO_KEYS

    def changes(self, world: int) -> tuple[Keys, Floats]:
        """`(local - base) / world`, for the rows where that is not zero."""
        keys = np.unique(np.concatenate(self._fresh))
        keys = keys[~self._bases.lacks(keys)]  # Ctrl-C may have cut a refresh short.
        with np.errstate(over="ignore", invalid="ignore"):
            changes = (self.rows.read(keys) - self._bases.read(keys)) / np.float32(world)
        changed = changes.any(axis=1)
        return keys[changed], changes[changed]

    def expire(self) -> None:
        self._bases.store.delete(np.concatenate(self._fresh))
        self._fresh = [_NO_KEYS]

    def clear(self) -> None:
        self.expire()
        self.sent_keys = _NO_KEYS
        self.rows.store = self._new_store(self._optimizer)
