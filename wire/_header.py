"""The commit header, as Python sees it."""

from dataclasses import dataclass
from enum import IntEnum


class Kind(IntEnum):
    """What a payload asks for."""

    SUBMIT = 0
    QUERY = 1
    CLOSE = 2
    ABORT = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Header:
    """The fields of a commit header. `pack` counts the rows when `rows` is left at 0."""

    session: int
    step: int = 0
    rank: int = 0
    world: int = 1
    dim: int
    rows: int = 0
    chunk: int = 0
    chunks: int = 1
    kind: Kind = Kind.SUBMIT
    learning_rate: float = 0.01
    divisor: int = 1
    version: int = 1
