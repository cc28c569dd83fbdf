"""A checkpoint's `manifest.json`. docs/internals/formats.md gives the format."""

import secrets
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash
from msgspec import Meta, Struct

from stepwire._disk import _files
from stepwire.checkpoint._description import TableDescription
from stepwire.checkpoint._transfer_messages import CheckpointId
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Count, Id, hash_of

FILE_NAME = "manifest.json"
FORMAT = "stepwire-checkpoint"
VERSION = 3


class PartEntry(Struct, frozen=True):
    file: Annotated[str, Meta(pattern=r"^parts-[0-9a-f]{16}/[0-9]+\.safetensors\Z")]
    bytes: Annotated[int, Meta(ge=8, le=64 << 20)]
    xxh3: str
    rows: Count
    counters: Count
    deleted: Count


class TableEntry(TableDescription):
    parts: list[PartEntry] = msgspec.field(default_factory=list)


class Base(Struct):
    id: CheckpointId
    paths: Annotated[list[str], Meta(min_length=1)]  # Each is relative to the delta's directory.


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
    body = msgspec.json.encode(manifest)
    whole = msgspec.json.encode(_Envelope(FORMAT, VERSION, checksum(body), msgspec.Raw(body)))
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
        manifest = msgspec.json.decode(body, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as cause:
        raise damaged(path, f"is not a whole manifest ({cause})") from None
    # The checksum does not cover the format's version.
    if envelope.version < 3 and any(table.model for table in manifest.tables):
        raise damaged(path, f"is not of its format version, {envelope.version}")
    for table in manifest.tables:
        table.model = table.model or hash_of(manifest.id, table.name)
    return manifest
