"""safetensors. The library writes only whole arrays, and gives numpy no bfloat16."""

from collections import deque
from pathlib import Path
from typing import Annotated

import msgspec

from stepwire.formats import _initializers
from stepwire.formats._output import replacing, write_columns
from stepwire.formats._rows import BadFile, Choice, Incoming, Outgoing
from stepwire.formats._tensors import Tensor, choose, chosen_rows

_HEADER_BYTES_MAX = 100_000_000  # The format's own limit.
_DTYPES = {
    "I64": "int64",
    "U64": "uint64",
    "I32": "int32",
    "U32": "uint32",
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
}
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def write(path: Path, rows: Outgoing) -> None:
    middle = 8 * rows.count
    end = middle + 4 * rows.count * rows.dim
    header = msgspec.json.encode(
        {
            "__metadata__": _initializers.as_metadata(rows),
            "keys": _Entry("I64", (rows.count,), (0, middle)),
            "values": _Entry("F32", (rows.count, rows.dim), (middle, end)),
        }
    )
    header += b" " * (-len(header) % 8)
    with replacing(path) as (file,):
        start = file.write(len(header).to_bytes(8, "little") + header)
        deque(write_columns(file, rows, start, start + middle), 0)


def read(path: Path, choice: Choice) -> Incoming:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _HEADER_BYTES_MAX:
            raise BadFile("it does not start with the length of a safetensors header")
        if len(header := file.read(min(length, size))) < length:
            raise BadFile(f"it is cut short inside its header of {length:,} bytes; copy it again")
    tensors, metadata = {}, None
    try:
        for name, fields in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
            if name == "__metadata__":
                metadata = msgspec.json.decode(fields)
            else:
                entry = msgspec.json.decode(fields, type=_Entry)
                start, end = entry.data_offsets
                dtype = _DTYPES.get(entry.dtype, repr(entry.dtype))
                at = 8 + length + start
                tensors[name] = Tensor(name, dtype, entry.shape, path, at, end - start)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as failure:
        raise BadFile(f"its safetensors header is damaged: {failure}") from None
    # The tensors must fill the file, or a damaged offset would shift every value unnoticed.
    end = 8 + length
    for tensor in sorted(tensors.values(), key=lambda each: (each.offset, each.size)):
        if tensor.offset != end:
            raise BadFile(f"tensor {tensor} does not start where the one before it ends")
        end += tensor.size
    if size != end:
        fault = "it is cut short" if size < end else "something follows its last tensor"
        raise BadFile(f"{fault}: it has {size:,} bytes, and should have {end:,}; copy it again")
    initializer = _initializers.in_metadata(metadata if isinstance(metadata, dict) else {})
    return chosen_rows(*choose(tensors, choice), initializer)
