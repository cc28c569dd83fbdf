"""What every format reads and writes: keys with their weights, a batch at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwire.store._settings import Initializer, Zeros
from stepwire.wire._codec import DIM_MAX

Keys = NDArray[np.uint64]
Values = NDArray[np.float32]

BATCH_BYTES = 8 << 20
# Above these bits, a row's place says which of a directory's parts it is in.
PART_SHIFT = 40
_LISTED_MAX = 8
_ZEROS = Zeros()


class BadFile(ValueError):
    """What is wrong with a file. Whoever opened the file adds its name."""


class RowBlock(NamedTuple):
    keys: Keys
    values: Values
    places: NDArray[np.int64]
    """Each row's line or index in the file, for messages."""


@dataclass(frozen=True)
class Incoming:
    """An opened file. `batches` reads it from its start, each time that it is called."""

    dim: int
    count: int | None  # Some formats do not say how many rows there are.
    batches: Callable[[], Iterator[RowBlock]]
    place: str = "row"
    origin: str = ""  # The tensors or columns that the rows come from.
    warning: str = ""  # What may be wrong with a file that can still be read.
    has_words: bool = False  # The keys are hashes of strings.
    parts: tuple[str, ...] = ()  # The names of the files, if the rows come from a directory.
    initializer: Initializer = _ZEROS  # Only our own exports state one.

    def spell_place(self, place: int) -> str:
        part, place = divmod(int(place), 1 << PART_SHIFT)
        return f"{place:,} of {self.parts[part]}" if self.parts else f"{place:,}"


@dataclass(frozen=True)
class Outgoing:
    """Rows to write. `batches` yields exactly `count` of them, or raises."""

    name: str
    dim: int
    count: int
    batches: Iterable[tuple[Keys, Values]]
    initializer: Initializer = _ZEROS


class Choice(NamedTuple):
    """What the user has said about a file. Each field is a flag."""

    keys: str | None = None
    values: str | None = None
    first_column: str | None = None
    dim: int | None = None
    paddle_rule: str | None = None


@contextlib.contextmanager
def about(name: object) -> Iterator[None]:
    try:
        yield
    except BadFile as fault:
        raise BadFile(f"{name}: {fault}") from None


def check_dim(dim: int, subject: str) -> int:
    if not 1 <= dim <= DIM_MAX:
        raise BadFile(f"{subject} {dim}, but a table's is from 1 to {DIM_MAX:,}")
    return dim


def as_float32(values: NDArray[Any]) -> Values:
    """What overflows is refused later, with its row."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32, copy=False)


def spell(key: int) -> str:
    """A key as its file may have it."""
    return str(key) if key < 2**63 else f"{key} (or {key - 2**64})"


def listing(items: Sequence[object]) -> str:
    """Names the first few items, and counts the rest, so that a message stays short."""
    more = f" and {len(items) - _LISTED_MAX:,} more" if len(items) > _LISTED_MAX else ""
    return (", ".join(map(str, items[:_LISTED_MAX])) or "none") + more
