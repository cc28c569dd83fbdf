"""The JSON bodies of saves, loads and followers."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from stepwire.checkpoint._description import Clock, LiveTable
from stepwire.store._settings import TableSettings
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Count, Id, Lineage, Name, Note
from stepwire.wire._stats_messages import Stoppage

# A frame's tag is the transfer's id, and in so many low bits the position of a table in its list.
TABLE_BITS = 16
_NAME_BYTES_MAX = 200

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


def in_session(name: str, verb: str) -> StepwireError:
    return error(
        Code.TABLE_IN_USE,
        f"table {name!r} has a session; close it, or end it with table.abort() or "
        f"`stepwire abort`, and then {verb} the table",
    )


class Place(Struct):
    """Which shard a server is, as a client sees it. `group` stands for that client's servers."""

    shard: Count
    shards: Id
    group: Annotated[str, Meta(max_length=64)]


class Save(Place):
    only: list[Name] | None = None
    id: CheckpointId | None = None  # The server notes what changes from now on, under this id.
    base: CheckpointId | None = None
    is_listing: bool = False  # A listing has weights alone, and outlasts silence and reconnections.


class Load(Place):
    tables: Annotated[list[LiveTable], Meta(max_length=1 << TABLE_BITS)] = []
    note: Note | None = None  # The server sets this. With None, the tables keep their notes.


class Alter(Place):
    """Begins a load of a table from itself. It is refused if the table has changed meanwhile."""

    lineage: Lineage  # The table has this lineage afterwards.
    clock: Clock
    settings: TableSettings
    is_decided: bool  # Another shard has been altered already, so this one must follow.


class NextPart(Struct):
    number: Count = 0  # A listing counts its requests, so that a repeat gets the same part.


class Follow(Struct):
    tables: list[LiveTable] | None  # The first request says what the follower has, and no other.
    wait_seconds: Annotated[float, Meta(ge=0, le=60)]  # The leader waits so long for a change.


class ChangeSet(Struct):
    """What takes a follower to its leader's state at one moment. The parts follow."""

    shard: Count
    shards: Id
    tables: list[LiveTable]
    dropped: list[Name]
    refusal: str | None = None  # Why the follower must keep its state, and is given no changes.
    stoppage: Stoppage | None = None  # The leader is a follower itself, and has stopped.


class Rewind(Struct):
    tables: list[Count]  # The positions of tables in the save's list.


class SnapshotTables(Struct):
    tables: list[LiveTable]

    def __post_init__(self) -> None:
        names = [table.name for table in self.tables]
        if names != sorted(set(names)):
            raise ValueError("the tables are not listed once each, by name")


class ShareRequest(Struct):
    name: str
    id: CheckpointId | None = None
    # A share that is written gets a clock and a count of skips for each of the save's tables.
    clocks: list[Clock] = []
    skipped: list[Clock] = []

    def __post_init__(self) -> None:
        checkpoint_name(self.name)


class FoundShare(Struct):
    ids: Annotated[list[str], Meta(min_length=1)]
    shard: int
    shards: int
    tables: list[LiveTable]


class Progress(Struct):
    rows: Count
    finished: bool


class End(Struct):
    published: bool = False  # Some shard may have been told to publish.
    saved: bool = False  # The checkpoint is whole and in place.
