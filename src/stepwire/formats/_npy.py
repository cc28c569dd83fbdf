"""numpy's `.npy`: a matrix, whose keys are its row numbers or lie in a second file."""

from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stepwire as sw
from stepwire.formats._rows import (
    BATCH_BYTES,
    BadFile,
    Choice,
    Incoming,
    RowBlock,
    as_float32,
    check_dim,
)


def read(path: Path, choice: Choice) -> Incoming:
    matrix = _mapped(path, "it")
    if matrix.dtype.kind != "f" or matrix.ndim != 2:
        raise BadFile(f"it is a .npy of {_describe(matrix)}, and not of floats of shape [N, dim]")
    count, dim = len(matrix), check_dim(matrix.shape[1], "its dim is")
    key_bytes, has_words, origin = 8, False, "numbered from 0"
    if choice.keys:
        column = _mapped(Path(choice.keys), choice.keys)
        if column.dtype.kind not in "iuSU" or column.shape != (count,):
            raise BadFile(
                f"its keys are {count:,} integers or strings, but {choice.keys} has "
                f"{_describe(column)}"
            )
        key_bytes, has_words = column.itemsize, column.dtype.kind in "SU"
        origin = f"by the keys in {choice.keys}"

    def batches() -> Iterator[RowBlock]:
        at_once = max(BATCH_BYTES // (key_bytes + 8 + 4 * dim), 1)
        # Each batch has a mapping of its own, so that the pages of the others are given back.
        for start in range(0, count, at_once):
            part = slice(start, start + at_once)
            values = as_float32(np.array(_mapped(path, "it")[part], order="C"))
            places = start + np.arange(len(values))
            keys = (
                np.array(_mapped(Path(choice.keys), choice.keys)[part]) if choice.keys else places
            )
            yield RowBlock(sw.as_keys(keys), values, places)

    return Incoming(dim, count, batches, origin=origin, has_words=has_words)


def _mapped(path: Path, name: str) -> NDArray[Any]:
    try:
        mapped: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as fault:
        raise BadFile(
            f"{name} is not a whole .npy of plain numbers or strings ({str(fault)[:200]!r}); copy "
            "it again, or save it with a dtype other than object"
        ) from None
    return mapped


def _describe(array: NDArray[Any]) -> str:
    return f"{array.dtype.name} {list(array.shape)}"
