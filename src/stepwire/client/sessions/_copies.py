"""A Geo rank's copies of rows, and what it has changed in them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwire.client.sessions._local import LocalRows, distinct
from stepwire.store._native import NativeStorage, NativeStore
from stepwire.store._settings import TableSettings, Zeros

Keys = NDArray[np.uint64]
Floats = NDArray[np.float32]
_NO_KEYS: Keys = np.empty(0, np.uint64)


class Copies:
    """A copy is fresh from when it is fetched until the rank next sends its changes.

    A stale one is kept for the optimizer's slots, and is fetched again before it is used.
    """

    def __init__(self, settings: TableSettings) -> None:
        self._dim, self._optimizer = settings.dim, settings.optimizer
        self.rows = LocalRows(self._new_store(), self._dim)
        # These go by a copy's place in the store. The last flag is never set, and is absent keys'.
        self._is_fresh = np.zeros(1, bool)
        self._keys, self._bases = _NO_KEYS, np.empty((0, self._dim), np.float32)
        # A step has the keys of its pull, so the last that were all fresh are kept, with places.
        self._checked: tuple[Keys, NDArray[np.uint32]] | None = None
        self.sent_keys = _NO_KEYS
        """The keys whose changes were last sent are fetched again along with the next need."""
        self.sent_steps = 0
        """How many of the steps that trained this table have had their changes sent."""

    def _new_store(self) -> NativeStore:
        settings = TableSettings(self._dim, self._optimizer, Zeros())
        return NativeStorage(None).open("copies", settings)

    def stale(self, keys: Keys) -> Keys:
        """The distinct keys that have no fresh copy. The array must not change afterwards."""
        if self._checked and np.array_equal(keys, self._checked[0]):
            return _NO_KEYS
        is_fresh = self._is_fresh.take(places := self.rows.locate(keys), mode="clip")
        self._checked = (keys, places) if is_fresh.all() else None
        return _NO_KEYS if self._checked else distinct(keys[~is_fresh])

    def read(self, keys: Keys, out: Floats) -> None:
        checked = self._checked
        self.rows.read(keys, out, checked[1] if checked and checked[0] is keys else None)

    def size_with(self, keys: Keys) -> int:
        """The keys are distinct."""
        return self.rows.store.rows + int(np.count_nonzero(self.rows.lacks(keys)))

    def refresh(self, stale: Keys, rows: Floats) -> None:
        """Wherever Ctrl-C cuts this short, no copy is fresh without its base."""
        self.rows.store.assign(stale, rows, replace=True, keeps_slots=True)
        if (count := self.rows.store.rows) >= len(self._is_fresh):
            self._keys, self._bases, self._is_fresh = (
                _grown(each, 2 * count) for each in (self._keys, self._bases, self._is_fresh)
            )
        places = self.rows.locate(stale).astype(np.intp)
        self._keys[places], self._bases[places] = stale, rows
        self._is_fresh[places] = True
        self.sent_keys = _NO_KEYS

    def changes(self, world: int) -> tuple[Keys, Floats]:
        """`(local - base) / world`, for the rows where that is not zero."""
        places = np.flatnonzero(self._is_fresh)
        changes = self.rows.read(keys := self._keys[places])
        with np.errstate(over="ignore", invalid="ignore"):
            changes -= self._bases.take(places, 0)
            changes /= np.float32(world)
        changed = changes.any(axis=1)
        return (keys, changes) if changed.all() else (keys[changed], changes[changed])

    def expire(self) -> None:
        self._checked = None
        self._is_fresh[:] = False

    def clear(self) -> None:
        self.expire()
        self.sent_keys = _NO_KEYS
        self.rows.store = self._new_store()


def _grown(array: NDArray[Any], length: int) -> NDArray[Any]:
    grown = np.zeros((length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
