"""The JSON bodies of saves, loads and followers."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from stepwire.wire._messages import Count, Id, Name

# A frame's tag is the transfer's, and below it the position of a table in the transfer's list.
TABLE_BITS = 16
_NAME_BYTES_MAX = 200

Clock = Annotated[int, Meta(ge=0, le=2**62)]  # So that no run of steps can take it past 63 bits.
CheckpointId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]


def checkpoint_name(name: Any) -> str:
    """A name that is safe as one directory's."""
    if not isinstance(name, str):
        raise TypeError(f"a checkpoint's name must be a string, not {name!r}")
    is_plain = re.fullmatch(r"\w[\w .:=+@-]*", name) and ".." not in name
    if not is_plain or len(name.encode()) > _NAME_BYTES_MAX:
        raise ValueError(
            f"a checkpoint's name is not a path: it starts with a letter or digit, has up to "
            f"{_NAME_BYTES_MAX} bytes of those, spaces and _.:=+@-, and no '..'; not {name!r}"
        )
    return name


class TableState(Struct):
    name: Name
    settings: dict[str, Any]
    clock: Clock
    rows: Count = 0
    synchronous: bool = True
    load: int = 0
    # These three are new in frames of version 2.
    skipped: Clock = 0
    undoable: bool = False
    knows_changes: bool = False  # Its parts are a delta of `base`, with nothing to compare.

    def __post_init__(self) -> None:
        if self.skipped > self.clock:
            raise ValueError("a table cannot have skipped more steps than it has had")


class Begin(Struct):
    shard: Count
    shards: Id
    group: Annotated[str, Meta(max_length=64)]
    tables: Annotated[list[TableState], Meta(max_length=1 << TABLE_BITS)] = []  # For a load.
    counts_skips: bool = False  # Otherwise a save's clocks leave the skipped steps out.
    # The rest is for a save in frames of version 2.
    only: list[Name] | None = None
    id: CheckpointId | None = None  # The server notes what changes from now on, under this id.
    base: CheckpointId | None = None
    is_listing: bool = False  # It has weights alone, and outlasts silence and reconnections.


class NextPart(Struct):
    number: Count = 0  # A listing counts its requests, so that a repeat gets the same part.


class Follow(Struct):
    is_first: bool
    wait_seconds: Annotated[float, Meta(ge=0, le=60)]  # For a change, before an empty batch.


class FollowedTable(Struct):
    id: Id
    name: Name
    clock: Clock
    skipped: Clock
    load: int
    settings: dict[str, Any] | None = None  # It has them if its parts are the whole table.


class ChangeSet(Struct):
    """What takes a follower to its leader's state at one moment. Its parts follow."""

    shard: Count
    shards: Id
    tables: list[FollowedTable]
    dropped: list[Id]


class Rewind(Struct):
    tables: list[Count]  # Positions among those that a save holds.


class SnapshotTables(Struct):
    tables: list[TableState]

    def __post_init__(self) -> None:
        names = [table.name for table in self.tables]
        if names != sorted(set(names)):
            raise ValueError("the tables are not listed once each, by name")


class ShareRequest(Struct):
    name: str
    id: CheckpointId | None = None
    clocks: list[Clock] = []  # For writing: one for each held table.
    skipped: list[Clock] = []  # Likewise, or none.

    def __post_init__(self) -> None:
        checkpoint_name(self.name)


class FoundShare(Struct):
    ids: Annotated[list[str], Meta(min_length=1)]
    shard: int
    shards: int
    tables: list[TableState]


class Progress(Struct):
    rows: Count
    finished: bool


class End(Struct):
    published: bool = False  # Some shard may have been told to.
