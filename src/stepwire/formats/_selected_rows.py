"""Paddle's SelectedRows: the ids, and then one tensor with a row for each."""

import struct
from pathlib import Path

from stepwire.formats import _sidecar
from stepwire.formats._output import write_columns
from stepwire.formats._protobuf import DAMAGED, Message, field
from stepwire.formats._rows import BadFile, Choice, Incoming, Outgoing
from stepwire.formats._tensors import Tensor, rows_of

_HEAD = struct.Struct("<IQ")  # The version, and how many ids.
_MIDDLE = struct.Struct("<qIi")  # The height, the tensor's version, and its descriptor's length.
_DESCRIPTOR_BYTES_MAX = 1024
_DTYPE, _DIMS = 1, 2
_FLOAT32 = 5
_DTYPES = {4: "float16", _FLOAT32: "float32", 6: "float64", 22: "bfloat16"}


def write(path: Path, rows: Outgoing) -> None:
    descriptor = field(_DTYPE, _FLOAT32) + field(_DIMS, rows.count) + field(_DIMS, rows.dim)
    middle = _HEAD.size + 8 * rows.count
    with _sidecar.replacing_both(path, rows) as file:
        file.write(_HEAD.pack(0, rows.count))
        written = write_columns(file, rows, _HEAD.size, middle + _MIDDLE.size + len(descriptor))
        height = max((int(keys.max()) + 1 for keys, _ in written if len(keys)), default=0)
        file.seek(middle)
        file.write(_MIDDLE.pack(min(height, 2**63 - 1), 0, len(descriptor)) + descriptor)


def read(path: Path, _: Choice) -> Incoming:
    size = path.stat().st_size
    with path.open("rb") as file:

        def take(at: int, length: int) -> bytes:
            if at + length > size:
                raise BadFile(
                    f"it is cut short, or is not a SelectedRows: it has {size:,} bytes, and "
                    f"should have at least {at + length:,}"
                )
            file.seek(at)
            return file.read(length)

        version, count = _HEAD.unpack(take(0, _HEAD.size))
        if version:
            raise BadFile("it does not start as a SelectedRows of version 0 does")
        middle = _HEAD.size + 8 * count
        _height, version, length = _MIDDLE.unpack(take(middle, _MIDDLE.size))
        if version or not 0 <= length <= _DESCRIPTOR_BYTES_MAX:
            raise BadFile(f"it is not a SelectedRows, or {DAMAGED}")
        descriptor = Message(take(middle + _MIDDLE.size, length))
    start = middle + _MIDDLE.size + length
    dtype = _DTYPES.get(code := descriptor.integer(_DTYPE), f"Paddle's type {code}")
    rows = rows_of(
        Tensor("ids", "int64", (count,), path, _HEAD.size, 8 * count),
        Tensor("values", dtype, tuple(descriptor.integers[_DIMS]), path, start, size - start),
    )
    return _sidecar.completed(path, rows)
