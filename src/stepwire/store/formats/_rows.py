"""What every format reads and writes: keys with their weights, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Values = NDArray[np.float32]

BATCH_BYTES = 8 << 20


class BadFile(ValueError):
    """What is wrong with a file. Whoever opened it adds its name."""


class Batch(NamedTuple):
    keys: Keys
    values: Values
    places: NDArray[np.int64]
    """Each row's line or index in the file, for messages."""


@dataclass(frozen=True)
class Incoming:
    """An opened file. `batches` reads it from its start, each time that it is called."""

    dim: int
    count: int | None  # Where the file says.
    batches: Callable[[], Iterator[Batch]]
    place: str = "row"
    origin: str = ""  # Which of the file's tensors these are.


@dataclass(frozen=True)
class Outgoing:
    """Rows to write. `batches` yields exactly `count` of them, or raises."""

    name: str
    dim: int
    count: int
    batches: Iterable[tuple[Keys, Values]]


class Choice(NamedTuple):
    """The tensors that the user has named."""

    keys: str | None = None
    values: str | None = None


def spell(key: int) -> str:
    """A key as its file may have it."""
    return str(key) if key < 2**63 else f"{key} (or {key - 2**64})"
