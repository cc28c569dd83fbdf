"""A TensorFlow checkpoint. TensorFlow's own reader and writer hold each tensor whole in memory."""

import re
from pathlib import Path

from stepwire._disk._crc32c import crc32c
from stepwire.formats import _initializers, _sorted_table
from stepwire.formats._output import replacing, write_columns
from stepwire.formats._protobuf import Message, field, fixed32_field
from stepwire.formats._rows import BadFile, Choice, Incoming, Outgoing
from stepwire.formats._sorted_table import masked, unmasked
from stepwire.formats._tensors import Tensor, choose, chosen_rows
from stepwire.store._settings import Initializer, Zeros

_INDEX_BYTES_MAX = 64 << 20  # A tensor takes about 100 bytes.
_INITIALIZER_BYTES_MAX = 64 << 10
_SUFFIX = re.compile(r"(?<=.)\.(index|data-[0-9]{5}-of-[0-9]{5})$")
# The fields of BundleHeaderProto, VersionDef, BundleEntryProto and TensorShapeProto.
_SHARDS, _ENDIANNESS, _VERSION = 1, 2, 3
_PRODUCER, _CONSUMER_MIN = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)
_DIM, _DIM_SIZE = 2, 1
_FLOAT32, _UINT8, _INT64 = 1, 4, 9
_DTYPES = {
    _FLOAT32: "float32",
    2: "float64",
    3: "int32",
    _UINT8: "uint8",
    7: "string",
    _INT64: "int64",
    14: "bfloat16",
    19: "float16",
    22: "uint32",
    23: "uint64",
}


def index_of(path: Path) -> Path:
    """`path` is the checkpoint's prefix, or one of its files."""
    return Path(_SUFFIX.sub("", str(path)) + ".index")


def _data_file(index: Path, shard: int, shards: int) -> Path:
    return Path(f"{str(index).removesuffix('.index')}.data-{shard:05}-of-{shards:05}")


def _entry(dtype: int, shape: tuple[int, ...], offset: int, size: int, crc: int) -> bytes:
    dims = b"".join(field(_DIM, field(_DIM_SIZE, length)) for length in shape)
    where = field(_OFFSET, offset) + field(_SIZE, size)
    return field(_DTYPE, dtype) + field(_SHAPE, dims) + where + fixed32_field(_CRC, masked(crc))


def write(path: Path, rows: Outgoing) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a directory; name a prefix in it, such as {path / 'table'}")
    index, middle = index_of(path), 8 * rows.count
    with replacing(_data_file(index, 0, 1), index) as (data_file, index_file):
        keys_crc = values_crc = 0
        for keys, values in write_columns(data_file, rows, 0, middle):
            keys_crc = crc32c(keys_crc, keys.tobytes())
            values_crc = crc32c(values_crc, values.tobytes())
        shape, size = (rows.count, rows.dim), 4 * rows.count * rows.dim
        data_file.seek(middle + size)
        length = data_file.write(stated := _initializers.encode(rows))
        initializer = _entry(_UINT8, (length,), middle + size, length, crc32c(0, stated))
        entries = {
            b"": field(_SHARDS, 1) + field(_VERSION, field(_PRODUCER, 1)),
            f"{rows.name}-initializer".encode(): initializer,
            f"{rows.name}-keys".encode(): _entry(_INT64, shape[:1], 0, middle, keys_crc),
            f"{rows.name}-values".encode(): _entry(_FLOAT32, shape, middle, size, values_crc),
        }
        index_file.write(_sorted_table.encode(entries))


def read(path: Path, choice: Choice) -> Incoming:
    index = index_of(path)
    if index.stat().st_size > _INDEX_BYTES_MAX:
        raise BadFile(f"its index has over {_INDEX_BYTES_MAX:,} bytes, which is the limit")
    entries = _sorted_table.decode(index.read_bytes())
    header = Message(entries.pop(b"", b""))
    if header.integer(_ENDIANNESS):
        raise BadFile("it is big-endian; save it again on a little-endian machine")
    if (version := header.message(_VERSION).integer(_CONSUMER_MIN)) > 1:
        raise BadFile(f"it needs a reader of version {version}, and this one is of version 1")
    tensors = {}
    for key, description in entries.items():
        if key.startswith(b"\0"):  # Such a key is one slice of a partitioned variable.
            continue
        name, entry = key.decode(errors="replace"), Message(description)
        dims = entry.message(_SHAPE).strings[_DIM]
        tensors[name] = Tensor(
            name,
            _DTYPES.get(code := entry.integer(_DTYPE), f"TensorFlow's type {code}"),
            tuple(Message(dim).integer(_DIM_SIZE) for dim in dims),
            _data_file(index, entry.integer(_SHARD), header.integer(_SHARDS)),
            entry.integer(_OFFSET),
            entry.integer(_SIZE),
            (crc32c, unmasked(entry.integer(_CRC))),
            "is saved in slices; restore it in TensorFlow, and save it as one variable"
            if entry.strings[_SLICES]
            else None,
        )
    keys, values = choose(tensors, choice)
    stated = tensors.get(f"{values.name.removesuffix('-values')}-initializer")
    return chosen_rows(keys, values, _initializer_in(stated))


def _initializer_in(tensor: Tensor | None) -> Initializer:
    if tensor is None or tensor.dtype != "uint8" or len(tensor.shape) != 1:
        return Zeros()
    tensor.check_extent()
    return _initializers.decode(bytes(next(tensor.pieces(_INITIALIZER_BYTES_MAX), b"")))
