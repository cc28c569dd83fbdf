"""Turns what callers pass as keys and gradients into the arrays that go on the wire."""

import contextlib
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest


def _as_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):  # A tensor that needs a gradient refuses to become an array.
        values = values.detach()
        values = values.float() if values.is_floating_point() else values  # numpy has no bfloat16.
    return np.asarray(values)


def _key_from_object(value: Any) -> int:
    if isinstance(value, str | bytes):
        return xxh3_64_intdigest(value.encode() if isinstance(value, str) else value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"keys must be integers or strings, not {type(value).__name__}")
    key = operator.index(value)
    if not -(2**63) <= key < 2**64:
        raise ValueError(f"key {key} does not fit in 64 bits")
    return key % 2**64


def as_keys(keys: Any) -> NDArray[np.uint64]:
    """Contiguous uint64, in the same shape. Signed keys keep their bits, and strings are hashed."""
    # Left to itself numpy would make floats of [-1, 2**63] and strings of [1, "a"], drop a string's
    # last NULs, and pad every string to the longest.
    is_typed = hasattr(keys, "__array__") or isinstance(keys, range)
    array = _as_array(keys) if is_typed else np.array(keys, dtype=object)
    if array.dtype.kind in "iu":
        wide = np.int64 if array.dtype.kind == "i" else np.uint64
        return np.require(array, wide, ["C", "A"]).view(np.uint64)
    if array.size and array.dtype.kind not in "OSTU":
        raise TypeError(f"keys must be integers or strings, not {array.dtype}")
    values = array.ravel().tolist()
    if {*map(type, values)} == {int}:
        with contextlib.suppress(OverflowError):
            return array.astype(np.int64, order="C").view(np.uint64)
    return np.fromiter(map(_key_from_object, values), np.uint64).reshape(array.shape)


def as_floats(values: Any) -> NDArray[np.float32]:
    """Contiguous float32, in the same shape. What is too large for float32 becomes infinite."""
    array = _as_array(values)
    typed_as_integers = array.dtype.kind in "iu" and not hasattr(values, "dtype")
    if array.dtype.kind != "f" and not typed_as_integers:
        raise TypeError(f"expected floats, not {array.dtype}")
    with np.errstate(over="ignore"):
        return np.require(array, np.float32, ["C", "A"])
