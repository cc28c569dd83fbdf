"""What the log says, other than steps. docs/internals/formats.md has the format."""

from typing import Any

import msgspec
from msgspec import Struct

from stepwire.wire._messages import Settle
from stepwire.wire._transfer_messages import Begin

FORMAT = 2

RequestId = tuple[int, int]
"""The channel that a client named in its hello, and the request's id on that channel."""


class Note(Struct, tag=True):
    """A record's first line. `table` is always a table's id."""


class Created(Note):
    table: int
    name: str
    settings: dict[str, Any]
    group: str
    shard: int
    shards: int


class Carried(Struct):
    """A table that was there when its log began. Its rows are in the state of that generation."""

    created: Created
    load: int
    events: list[Any]


class Start(Note):
    format: int
    server: str
    generation: int
    follows_bytes: int
    """The size of the log before this one."""
    tables: list[Carried]
    applied: list[RequestId] = msgspec.field(default_factory=list)
    """The latest assigns and deletes."""


class UndoPart(Note):
    """Follows `Start`, and is followed by a part of what a carried table's last step found."""

    table: int


class Frozen(Note):
    tables: list[str]
    epoch: int


class Settled(Note):
    settle: Settle
    """With only the targets whose tables were frozen."""


class Happened(Note):
    """To a session."""

    table: int
    event: Any


class Assigned(Note):
    """Followed by the keys, then their rows."""

    table: int
    replace: bool
    request: RequestId | None = None
    slots: bool = False


class Deleted(Note):
    """Followed by the keys."""

    table: int
    request: RequestId | None = None


class Dropped(Note):
    table: int


class LoadBegan(Note):
    load: int
    begin: Begin


class LoadPart(Note):
    """Followed by a part of a checkpoint, for the table at this position in the load."""

    load: int
    position: int


class LoadEnded(Note):
    load: int
    tables: list[int] | None
    """The ids under which its tables are served from here on, or None if it was given up."""


class Stopped(Note):
    """Follows the last change, so that damage to that one is not taken for a torn record."""


AnyNote = (
    Created
    | UndoPart
    | Frozen
    | Settled
    | Happened
    | Assigned
    | Deleted
    | Dropped
    | LoadBegan
    | LoadPart
    | LoadEnded
    | Stopped
)
_DECODER: msgspec.json.Decoder[AnyNote] = msgspec.json.Decoder(AnyNote)


def decode_note(body: bytes) -> tuple[AnyNote, bytes]:
    line, _, data = body.partition(b"\n")
    return _DECODER.decode(line), data
