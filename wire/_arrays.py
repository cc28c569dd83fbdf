"""Turns what callers pass as keys and gradients into the arrays that go on the wire."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _as_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):  # A tensor that needs a gradient refuses to become an array.
        values = values.detach()
        values = values.float() if values.is_floating_point() else values  # numpy has no bfloat16.
    return np.asarray(values)


def _key_from_object(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"keys must be integers, not {type(value).__name__}")
    key = operator.index(value)
    if not -(2**63) <= key < 2**64:
        raise ValueError(f"key {key} does not fit in 64 bits")
    return key % 2**64


def as_keys(keys: Any) -> NDArray[np.uint64]:
    """Contiguous uint64, in the same shape. Signed keys keep their 64-bit pattern."""
    array = _as_array(keys)
    if array.dtype.kind in "iu":
        wide = np.int64 if array.dtype.kind == "i" else np.uint64
        return np.require(array, wide, ["C", "A"]).view(np.uint64)
    if array.size and array.dtype.kind != "O" and hasattr(keys, "dtype"):
        raise TypeError(f"keys must be integers, not {array.dtype}")
    # numpy makes floats of a list with both -1 and 2**63, so each key is read as it was given.
    given = np.array(keys if array.size else array, dtype=object)
    return np.fromiter(map(_key_from_object, given.flat), np.uint64).reshape(given.shape)


def as_floats(values: Any) -> NDArray[np.float32]:
    """Contiguous float32, in the same shape. What is too large for float32 becomes infinite."""
    array = _as_array(values)
    typed_as_integers = array.dtype.kind in "iu" and not hasattr(values, "dtype")
    if array.dtype.kind != "f" and not typed_as_integers:
        raise TypeError(f"expected floats, not {array.dtype}")
    with np.errstate(over="ignore"):
        return np.require(array, np.float32, ["C", "A"])
