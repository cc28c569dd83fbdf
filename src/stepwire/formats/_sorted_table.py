"""LevelDB's sorted table: the index of a TensorFlow checkpoint."""

import struct
from collections.abc import Callable, Iterator
from io import BytesIO

from stepwire._disk._crc32c import crc32c
from stepwire.formats._protobuf import take, take_varint, varint
from stepwire.formats._rows import BadFile

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_HANDLES_BYTES = 40
_TRAILER = struct.Struct("<BI")  # The compression, and the checksum.
_MASK = 0xA282EAD8
# A key may share its start with the one before it, but TensorFlow writes every 16th in full.
_EXPANSION_MAX = 32
# Snappy shrinks the long, similar names of a model further.
_EXTRA_BYTES = 16 << 20
_SNAPPY = 1
_DAMAGED = "its index is damaged; copy it again"


def masked(crc: int) -> int:
    """Returns a checksum in the form in which LevelDB stores it."""
    return ((crc >> 15 | crc << 17) + _MASK) % 2**32


def unmasked(stored: int) -> int:
    rotated = (stored - _MASK) % 2**32
    return (rotated >> 17 | rotated << 15) % 2**32


def encode(entries: dict[bytes, bytes]) -> bytes:
    table = bytearray()

    def add_block(pairs: list[tuple[bytes, bytes]]) -> bytes:
        block = b"".join(
            varint(0) + varint(len(key)) + varint(len(value)) + key + value for key, value in pairs
        )
        block += struct.pack("<II", 0, 1)  # A search restarts at one place: the first entry.
        handle = varint(len(table)) + varint(len(block))
        table.extend(block + _TRAILER.pack(0, masked(crc32c(0, block + b"\0"))))
        return handle

    data = add_block(sorted(entries.items()))
    handles = add_block([]) + add_block([(max(entries), data)])
    return bytes(table) + handles.ljust(_HANDLES_BYTES, b"\0") + _MAGIC


def decode(table: bytes) -> dict[bytes, bytes]:
    if not table.endswith(_MAGIC):
        raise BadFile("its index is cut short, or is not that of a TensorFlow checkpoint")
    footer = BytesIO(table[-len(_MAGIC) - _HANDLES_BYTES :])
    take_varint(footer), take_varint(footer)  # The block of filters, which nobody writes.
    allowance = _EXPANSION_MAX * len(table) + _EXTRA_BYTES

    def spend(size: int) -> None:
        nonlocal allowance
        if (allowance := allowance - size) < 0:
            raise BadFile(_DAMAGED)

    return {
        key: value
        for _, handle in _block(table, footer, spend)
        for key, value in _block(table, BytesIO(handle), spend)
    }


def _block(
    table: bytes, handle: BytesIO, spend: Callable[[int], None]
) -> Iterator[tuple[bytes, bytes]]:
    start = take_varint(handle)
    end = start + take_varint(handle)
    if end + _TRAILER.size > len(table):
        raise BadFile(_DAMAGED)
    spend(end - start)
    compression, checksum = _TRAILER.unpack_from(table, end)
    if crc32c(0, table[start : end + 1]) != unmasked(checksum):
        raise BadFile("its index does not match its checksum; copy it again")
    block = table[start:end]
    if compression == _SNAPPY:
        block = _decompressed(block, spend)
    elif compression:
        raise BadFile(f"its index has compression {compression}, which TensorFlow does not write")
    length = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    entries, key = BytesIO(block), b""
    while entries.tell() < length:
        shared, own, value_bytes = (take_varint(entries) for _ in range(3))
        key = key[:shared] + take(entries, own)
        spend(len(key))
        yield key, take(entries, value_bytes)


def _decompressed(block: bytes, spend: Callable[[int], None]) -> bytes:
    try:
        import cramjam
    except ImportError as missing:
        raise BadFile(
            f'its index is compressed, and needs `pip install "stepwire[snappy]"`: {missing}'
        ) from None
    try:
        spend(cramjam.snappy.decompress_raw_len(block))
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError:
        raise BadFile(_DAMAGED) from None
