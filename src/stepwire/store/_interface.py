"""The public interface of a store written in Python."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Store(ABC):
    """Your own storage, for `Server(store=...)`. See docs/guides/stores.md.

    Any object with the four abstract methods will do. To offer the others, subclass this and
    override them. All calls come from one thread at a time, and arrays are borrowed for the call.
    """

    __module__ = "stepwire"

    @abstractmethod
    def open(self, name: str, dim: int, settings: dict[str, Any]) -> int:
        """Opens a table, once, and returns its clock: how many steps it has already."""

    @abstractmethod
    def pull(self, name: str, keys: NDArray[np.uint64], initial: bool) -> ArrayLike:
        """A row for each key. An absent key gives its initial row if `initial`, or else zeros."""

    @abstractmethod
    def apply(
        self, name: str, keys: NDArray[np.uint64], grads: NDArray[np.float32], step: int, lr: float
    ) -> None:
        """Applies one step to unique keys. `step` is the table's clock before it."""

    @abstractmethod
    def close(self, name: str) -> None:
        """The server has stopped."""

    def assign(
        self, name: str, keys: NDArray[np.uint64], rows: NDArray[np.float32], replace: bool
    ) -> None:
        """Gives unique keys these rows, with fresh slots. Without `replace`, a row there stays."""
        raise NotImplementedError

    def delete(self, name: str, keys: NDArray[np.uint64]) -> None:
        """Forgets keys, which may be absent or repeated."""
        raise NotImplementedError

    def count_rows(self, name: str) -> int:
        """How many keys have been assigned or stepped, and not deleted since."""
        raise NotImplementedError

    def save_state(self, name: str, state: bytes) -> None:
        """Keeps what the server must know of a table after a restart, in place of the last."""
        raise NotImplementedError

    def list_tables(self) -> Mapping[str, bytes]:
        """Each table's name and its last saved state. A server that starts opens them all."""
        raise NotImplementedError
