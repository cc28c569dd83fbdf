"""Turns what callers pass as keys and gradients into the arrays that go on the wire."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwire.wire._hashing import (
    keys_of_objects,
    keys_of_padded,
    keys_of_slices,
    keys_of_string_dtype,
)

_ARROW_STRINGS = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view")


def _as_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):  # A tensor that needs a gradient refuses to become an array.
        values = values.detach()
        values = values.float() if values.is_floating_point() else values  # numpy has no bfloat16.
    return np.asarray(values)


def _arrow_strings(keys: Any) -> list[Any] | None:
    """The chunks of a column of Arrow's, or of pandas in Arrow's form, if all in it are strings."""
    if getattr(getattr(keys, "dtype", None), "storage", None) == "pyarrow":
        keys = getattr(keys, "array", keys).__arrow_array__()
    if not type(keys).__module__.startswith("pyarrow") or not hasattr(keys, "null_count"):
        return None
    if keys.null_count:  # On the way to numpy, a null can become one of the other keys.
        raise TypeError(
            f"keys must be integers or strings, but {keys.null_count:,} of these are missing; "
            "fill them in, or leave them out"
        )
    if str(keys.type) not in _ARROW_STRINGS:
        return None
    return [each.cast("large_binary") for each in getattr(keys, "chunks", [keys]) if len(each)]


def _keys_of_chunk(chunk: Any) -> NDArray[np.uint64]:
    _, offsets, data = chunk.buffers()
    ends = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
    return keys_of_slices(np.frombuffer(data or b"", np.uint8), ends)


def _as_objects(keys: Any) -> NDArray[Any]:
    first = keys
    while isinstance(first, list | tuple) and first:
        first = first[0]
    is_bytes = isinstance(first, memoryview) and first.format == "B"
    if is_bytes or isinstance(first, bytearray) or hasattr(first, "as_buffer"):
        raise TypeError(  # numpy would make a key of each of its bytes.
            f"keys must be integers or strings, not {type(first).__name__}; give str or bytes"
        )
    return np.array(keys, dtype=object)


def as_keys(keys: Any) -> NDArray[np.uint64]:
    """Contiguous uint64, in the same shape. Signed keys keep their bits, and strings are hashed."""
    if type(keys) is list and keys and isinstance(keys[0], int | str | bytes):
        return keys_of_objects(keys)
    if type(keys) is not np.ndarray and (chunks := _arrow_strings(keys)):
        return np.concatenate([_keys_of_chunk(each) for each in chunks])
    # Left to itself numpy would make floats of [-1, 2**63] and strings of [1, "a"], drop a string's
    # last NULs, and pad every string to the longest.
    is_typed = hasattr(keys, "__array__") or isinstance(keys, range)
    array = _as_array(keys) if is_typed else _as_objects(keys)
    if array.dtype.kind in "iu":
        wide = np.int64 if array.dtype.kind == "i" else np.uint64
        return np.require(array, wide, ["C", "A"]).view(np.uint64)
    if array.size and array.dtype.kind not in "OSTU":
        has_gaps = array.dtype.kind == "f" and np.isnan(array).any()
        cause = "; some are missing, which makes floats of a column" if has_gaps else ""
        raise TypeError(f"keys must be integers or strings, not {array.dtype}{cause}")
    if array.dtype.kind in "SU":
        flat = np.require(array.ravel(), array.dtype.newbyteorder("="), ["C", "A"])
        return keys_of_padded(flat).reshape(array.shape)
    if array.dtype.kind == "T":
        return keys_of_string_dtype(array.ravel()).reshape(array.shape)
    return keys_of_objects(array.ravel().tolist()).reshape(array.shape)


def as_floats(values: Any) -> NDArray[np.float32]:
    """Contiguous float32, in the same shape. What is too large for float32 becomes infinite."""
    array = _as_array(values)
    typed_as_integers = array.dtype.kind in "iu" and not hasattr(values, "dtype")
    if array.dtype.kind != "f" and not typed_as_integers:
        raise TypeError(f"expected floats, not {array.dtype}")
    with np.errstate(over="ignore"):
        return np.require(array, np.float32, ["C", "A"])
