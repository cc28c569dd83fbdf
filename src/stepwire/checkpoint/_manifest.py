"""A checkpoint's `manifest.json`. docs/internals/formats.md gives the format."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash
from msgspec import Meta, Struct

from stepwire._disk import _files
from stepwire.store._settings import TableSettings
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Count, Id, Name
from stepwire.wire._transfer_messages import CheckpointId, Clock, TableState

FILE_NAME = "manifest.json"
FORMAT = "stepwire-checkpoint"
VERSION = 2


class PartEntry(Struct, frozen=True):
    file: Annotated[str, Meta(pattern=r"^parts-[0-9a-f]{16}/[0-9]+\.safetensors\Z")]
    bytes: Annotated[int, Meta(ge=8, le=64 << 20)]
    xxh3: str
    rows: Count
    counters: Count
    deleted: Count


class TableEntry(Struct):
    name: Name
    settings: TableSettings
    clock: Clock
    rows: Count  # That the table has in this share, with the base's.
    delta: bool = False  # Its parts are changes to the base's table of this name.
    parts: list[PartEntry] = []
    skipped: Clock = 0  # It is new in version 2.

    def __post_init__(self) -> None:
        if self.skipped > self.clock:
            raise ValueError("a table cannot have skipped more steps than it has had")


class Base(Struct):
    id: CheckpointId
    paths: Annotated[list[str], Meta(min_length=1)]  # Relative to the delta's directory.


class Manifest(Struct):
    id: CheckpointId  # The shares of one checkpoint have the same.
    tables: list[TableEntry]
    shard: Count = 0
    shards: Id = 1
    base: Base | None = None

    def __post_init__(self) -> None:
        if self.shard >= self.shards:
            raise ValueError(f"there is no shard {self.shard} of {self.shards}")
        if len({table.name for table in self.tables}) < len(self.tables):
            raise ValueError("a table is listed twice")


class _Envelope(Struct):
    """What every version has."""

    format: str
    version: Id
    xxh3: str = ""
    checkpoint: msgspec.Raw = msgspec.Raw(b"null")


def highest_clock(shards: Sequence[TableEntry | TableState]) -> tuple[int, int]:
    """The clock and the skips of a table whose shards may be apart, as after asynchronous steps."""
    clock = max(each.clock for each in shards)
    return clock, clock - max(each.clock - each.skipped for each in shards)


def new_id() -> str:
    return secrets.token_hex(8)


def parts_directory(checkpoint_id: str) -> str:
    return f"parts-{checkpoint_id}"


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def damaged(path: Path, how: str) -> StepwireError:
    return error(
        Code.BAD_CHECKPOINT, f"{str(path)!r} {how}; use another copy, or an earlier checkpoint"
    )


def encode(manifest: Manifest) -> bytes:
    """In version 1 wherever that can say it all, so that older releases can read it."""
    fields, version = msgspec.to_builtins(manifest), VERSION
    for table, entry in zip(fields["tables"], manifest.tables, strict=True):
        table["settings"] = entry.settings.to_json()
    if not any(table.skipped or table.settings.has_a_later_optimizer for table in manifest.tables):
        version = 1
        for table in fields["tables"]:
            del table["skipped"]
    body = msgspec.json.encode(fields)
    whole = msgspec.json.encode(_Envelope(FORMAT, version, checksum(body), msgspec.Raw(body)))
    return msgspec.json.format(whole, indent=1) + b"\n"


def read(directory: Path) -> Manifest:
    path = directory / FILE_NAME
    with _files.explained(f"read the checkpoint {str(directory)!r}", "nothing was changed"):
        try:
            data = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise error(
                Code.NO_CHECKPOINT,
                f"there is no checkpoint at {str(directory)!r}; give the directory that has its "
                f"{FILE_NAME}",
            ) from None
    try:
        envelope = msgspec.json.decode(data.decode("utf-8-sig"), type=_Envelope)
        if envelope.format != FORMAT:
            raise damaged(path, f"has the format {envelope.format!r}, not {FORMAT!r}")
        if envelope.version > VERSION:
            raise error(
                Code.NEWER_FORMAT,
                f"{str(path)!r} has format version {envelope.version}, and this stepwire reads up "
                f"to {VERSION}; upgrade it",
            )
        # White space does not count, so the file may be indented anew or get other line ends.
        body = msgspec.json.format(bytes(envelope.checkpoint), indent=-1)
        if checksum(body) != envelope.xxh3:
            raise damaged(path, "does not match its checksum, so it is damaged or was edited")
        return msgspec.json.decode(body, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as cause:
        raise damaged(path, f"is not a whole manifest ({cause})") from None
