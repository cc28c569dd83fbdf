"""Reads a log's records, and tells a torn end from damage."""

import mmap
import os
import struct
from collections.abc import Generator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from stepwire._disk._crc32c import crc32c
from stepwire.log._changes import FORMAT, Start
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

_MAGIC = b"swlg"
_HEADER = struct.Struct("<4sIQII")
_CRC_BYTES = 4
_SHARES_SYNC = 2


class Record(NamedTuple):
    kind: int
    body: bytes
    start: int
    end: int
    follows_sync: bool
    """All that was logged before it had reached the disk when it was written."""
    shares_sync: bool
    """The record was to reach the disk together with the one before it."""


class _Versioned(msgspec.Struct):
    format: int


def damaged(path: Path, cause: str) -> StepwireError:
    return error(
        Code.DATA_DAMAGED,
        f"cannot recover from {str(path)!r}: {cause}. Nothing has been changed; put back a copy of "
        "the directory, or start on an empty one and load a checkpoint",
    )


def records(path: Path) -> Generator[Record, None, None]:
    """Ends before a last record that is not whole. Raises at any other."""
    with path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, 0
        while start < size:
            if (header := _read_header(file.read(_HEADER.size))) is None:
                end = start + 1
                break
            kind, body_bytes, follows_sync = header
            if (end := start + _HEADER.size + body_bytes + _CRC_BYTES) > size:
                return
            body = file.read(body_bytes)
            if crc32c(0, body) != int.from_bytes(file.read(_CRC_BYTES), "little"):
                break
            yield Record(kind, body, start, end, follows_sync == 1, follows_sync == _SHARES_SYNC)
            start = end
        if start < size and _has_header_from(file, end):
            raise damaged(path, f"the record at byte {start:,} is damaged, and others follow it")


def read_start(path: Path, first: Record | None) -> Start:
    if first is None:
        raise damaged(path, "its first record is not whole")
    try:
        if (version := msgspec.json.decode(first.body, type=_Versioned).format) > FORMAT:
            raise error(
                Code.NEWER_FORMAT,
                f"{str(path)!r} has format {version}, and this stepwire reads up to {FORMAT}; "
                "upgrade it",
            )
        return msgspec.json.decode(first.body, type=Start)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as cause:
        raise damaged(path, f"it does not start as a log does ({cause})") from None


def _read_header(data: bytes) -> tuple[int, int, int] | None:
    if len(data) < _HEADER.size:
        return None
    magic, kind, body_bytes, follows_sync, crc = _HEADER.unpack(data)
    is_sound = magic == _MAGIC and crc == crc32c(0, data[:-_CRC_BYTES])
    return (kind, body_bytes, follows_sync) if is_sound else None


def _has_header_from(file: BinaryIO, offset: int) -> bool:
    with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        while (offset := data.find(_MAGIC, offset)) >= 0:
            header = _read_header(data[offset : offset + _HEADER.size])
            # A power cut can tear any of the records that were to share a sync.
            if header and header[2] != _SHARES_SYNC:
                return True
            offset += 1
    return False
