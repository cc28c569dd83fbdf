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
# The two values of a header's `sync_lag` that are no distance. Only formats 1 and 2 have the first.
_NEVER_SYNCS, _UNKNOWN = 0, 2


class Record(NamedTuple):
    kind: int
    body: bytes
    start: int
    end: int
    synced: int | None
    """When it was written the disk had so many bytes of its log, and all earlier logs."""


class _Versioned(msgspec.Struct):
    format: int


def damaged(path: Path, cause: str) -> StepwireError:
    return error(
        Code.DATA_DAMAGED,
        f"cannot recover from {str(path)!r}: {cause}. Nothing has been changed; put back a copy of "
        "the directory, or start on an empty one and load a checkpoint",
    )


def records(path: Path) -> Generator[Record, None, None]:
    """Ends before a record that is not whole. Raises if a later one shows that it was synced."""
    with path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, 0
        while start < size:
            if (header := _read_header(file.read(_HEADER.size))) is None:
                end = start + 1
                break
            kind, body_bytes, sync_lag = header
            if (end := start + _HEADER.size + body_bytes + _CRC_BYTES) > size:
                return
            body = file.read(body_bytes)
            if crc32c(0, body) != int.from_bytes(file.read(_CRC_BYTES), "little"):
                break
            yield Record(kind, body, start, end, _synced(start, sync_lag))
            start = end
        if start < size and _is_synced(file, start + 1, end):
            raise damaged(path, f"the record at byte {start:,} is damaged, and others follow it")


def is_cut_short(path: Path, start: int) -> bool:
    """Whether the log ends here, or within the record here. A killed server leaves nothing else."""
    with path.open("rb") as file:
        file.seek(start)
        if (header := _read_header(data := file.read(_HEADER.size))) is None:
            return len(data) < _HEADER.size
        return file.tell() + header[1] + _CRC_BYTES > os.fstat(file.fileno()).st_size


def follows_sync(path: Path) -> bool:
    """Whether any record of a log shows that the logs before it were synced."""
    with path.open("rb") as file:
        return bool(os.fstat(file.fileno()).st_size) and _is_synced(file, 0, 0)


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
    magic, kind, body_bytes, sync_lag, crc = _HEADER.unpack(data)
    is_sound = magic == _MAGIC and crc == crc32c(0, data[:-_CRC_BYTES])
    return (kind, body_bytes, sync_lag) if is_sound else None


def _synced(start: int, sync_lag: int) -> int | None:
    return None if sync_lag in (_NEVER_SYNCS, _UNKNOWN) else start - (sync_lag - 1)


def _is_synced(file: BinaryIO, size: int, offset: int) -> bool:
    """Whether a header from `offset` on shows that the disk had the first `size` bytes.

    A log that never syncs cannot tell a tear from damage, so any header of one counts.
    """
    with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        while (offset := data.find(_MAGIC, offset)) >= 0:
            if header := _read_header(data[offset : offset + _HEADER.size]):
                synced = _synced(offset, sync_lag := header[2])
                if sync_lag == _NEVER_SYNCS or (synced is not None and synced >= size):
                    return True
            offset += 1
    return False
