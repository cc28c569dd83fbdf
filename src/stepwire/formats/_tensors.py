"""Reads rows out of two tensors that lie in files, which is what every binary format holds."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwire.formats._rows import (
    BATCH_BYTES,
    BadFile,
    Choice,
    Incoming,
    RowBlock,
    Values,
    as_float32,
    check_dim,
    listing,
)
from stepwire.store._settings import Initializer

_INTEGERS = {"int64": "<i8", "uint64": "<u8", "int32": "<i4", "uint32": "<u4"}
_FLOATS = {"float32": "<f4", "float64": "<f8", "float16": "<f2", "bfloat16": "<u2"}
_LAYOUTS = {
    name: np.dtype(layout) for name, layout in (_INTEGERS | _FLOATS | {"uint8": "u1"}).items()
}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    size: int
    checksum: tuple[Callable[[int, bytes], int], int] | None = None  # A CRC, and its final value.
    obstacle: str | None = None  # Why the tensor cannot be read.

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {list(self.shape)})"

    def holds_values(self) -> bool:
        return self.dtype in _FLOATS and len(self.shape) == 2

    def holds_keys(self) -> bool:
        return self.dtype in _INTEGERS and len(self.shape) == 1

    def check_extent(self) -> None:
        if self.obstacle:
            raise BadFile(f"tensor {self} {self.obstacle}")
        if self.size != (needed := math.prod(self.shape) * _LAYOUTS[self.dtype].itemsize):
            raise BadFile(f"tensor {self} needs {needed:,} bytes, but has {self.size:,}")
        if (end := self.offset + self.size) > (size := self.path.stat().st_size):
            raise BadFile(
                f"it is cut short: tensor {self} ends at byte {end:,}, but {self.path.name} has "
                f"{size:,}; copy it again"
            )

    def pieces(self, rows: int) -> Iterator[NDArray[Any]]:
        layout, total = _LAYOUTS[self.dtype], 0
        row_bytes = math.prod(self.shape[1:]) * layout.itemsize
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.shape[0], rows):
                wanted = min(rows, self.shape[0] - start) * row_bytes
                if len(data := file.read(wanted)) < wanted:
                    raise BadFile("it was cut short while it was being read")
                if self.checksum:
                    total = self.checksum[0](total, data)
                    if start + rows >= self.shape[0] and total != self.checksum[1]:
                        raise BadFile(f"tensor {self} does not match its checksum; copy it again")
                yield np.frombuffer(data, layout).reshape(-1, *self.shape[1:])


def _as_float32(piece: NDArray[Any], dtype: str) -> Values:
    if dtype == "bfloat16":  # A bfloat16 is the upper half of a float32.
        return (piece.astype(np.uint32) << 16).view(np.float32)
    return as_float32(piece)


def rows_of(keys: Tensor | None, values: Tensor) -> Incoming:
    """Without `keys`, each row's key is its index."""
    if not values.holds_values():
        raise BadFile(f"tensor {values} cannot be the values, which are floats of shape [N, dim]")
    count, dim = values.shape
    check_dim(dim, f"tensor {values} has dim")
    values.check_extent()
    if keys is not None:
        if not keys.holds_keys():
            raise BadFile(
                f"tensor {keys} cannot be the keys, which are 32- or 64-bit integers of shape [N]"
            )
        if keys.shape[0] != count:
            raise BadFile(f"it has {keys.shape[0]:,} keys, but {count:,} rows of values")
        keys.check_extent()

    def batches() -> Iterator[RowBlock]:
        rows = BATCH_BYTES // (16 + 4 * dim)
        key_pieces = repeat(None) if keys is None else keys.pieces(rows)
        for number, (piece, ids) in enumerate(zip(values.pieces(rows), key_pieces, strict=False)):
            places = np.arange(len(piece)) + number * rows
            ids = places if ids is None else ids
            yield RowBlock(ids.astype(np.uint64), _as_float32(piece, values.dtype), places)

    return Incoming(dim, count, batches)


class NoChoice(BadFile):
    """The file may be sound, but it is not plain which of its tensors are the table."""

    def __init__(self, message: str, tensors: list[Tensor]) -> None:
        super().__init__(message)
        self.tensors = tensors


def choose(tensors: Mapping[str, Tensor], choice: Choice) -> tuple[Tensor | None, Tensor]:
    """The keys and values that were named, or else the only tensors that could be meant."""
    everything = list(tensors.values())

    def named(name: str) -> Tensor:
        if name not in tensors:
            raise BadFile(f"it has no tensor {name!r}; it has {listing(everything)}")
        return tensors[name]

    def partner(values: Tensor) -> Tensor | None:
        before, found, after = values.name.rpartition("values")
        return tensors.get(f"{before}keys{after}") if found else None

    if choice.values is not None:
        values = named(choice.values)
    else:
        matrices = [tensor for tensor in everything if tensor.holds_values()]
        candidates = [matrix for matrix in matrices if partner(matrix)] or matrices
        if len(candidates) != 1:
            raise NoChoice(
                f"name the table's tensor with --values; it has {listing(candidates)}"
                if candidates
                else f"no tensor has floats of shape [N, dim]; it has {listing(everything)}",
                everything,
            )
        (values,) = candidates
    if choice.keys is None:
        keys = partner(values)
        fitting = [each for each in everything if each.shape == values.shape[:1]]
        if keys is None and (fitting := [each for each in fitting if each.holds_keys()]):
            raise NoChoice(
                f"the keys of {values} could be in {listing(fitting)}; name them with --keys, "
                "or pass --keys '' to number the rows from 0",
                everything,
            )
    else:
        keys = named(choice.keys) if choice.keys else None
    return keys, values


def chosen_rows(keys: Tensor | None, values: Tensor, initializer: Initializer) -> Incoming:
    origin = f"{values}, " + (f"by {keys}" if keys else "numbered from 0")
    return replace(rows_of(keys, values), origin=origin, initializer=initializer)
