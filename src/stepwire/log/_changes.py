"""The changes of a shard other than steps, as the log keeps them. See docs/internals/formats.md.

A change's `table` is always a table's id. Some changes have data beside them.
"""

import msgspec
from msgspec import Struct

from stepwire.checkpoint._transfer_messages import Load
from stepwire.coordinator._events import Event
from stepwire.store._settings import TableSettings
from stepwire.wire._messages import Count, Id, Note, Serial, Settle

FORMAT = 3

RequestId = tuple[int, int]
"""The channel that a client named in its hello, and the request's id on that channel."""


class _Note(Struct, tag=True):
    """The first line of a record."""


class Created(_Note):
    table: Id
    name: str
    settings: TableSettings
    group: str
    shard: int
    shards: int
    model: Count = 0  # Formats 1 and 2 have none.


class Carried(Struct):
    """A table that was there when its log began. Its rows are in the state of that generation."""

    created: Created
    load: int
    events: list[Event]
    alters: Count = 0
    doubted: bool = False
    note: Note | None = None


class Start(_Note):
    """A log's first record. As a change, it has a shard remember its latest requests and drops."""

    format: int
    server: str
    generation: int
    follows_bytes: int
    """The size of the log before this one."""
    tables: list[Carried]
    applied: list[RequestId] = msgspec.field(default_factory=list)
    dropped_models: list[Count] = msgspec.field(default_factory=list)
    boot: str | None = None
    """The kernel's boot id, if the log's server answers before the disk has a record."""


class UndoPart(_Note):
    """The data is a part of what a carried table's last step found. These follow `Start`."""

    table: int


class Frozen(_Note):
    tables: list[str]
    epoch: Serial


class Settled(_Note):
    settle: Settle
    """The request, with only the targets whose tables were frozen."""


class Happened(_Note):
    """An event has changed the session that the table leads."""

    table: int
    event: Event


class Assigned(_Note):
    """The data is the keys, then their rows."""

    table: int
    replace: bool
    request: RequestId | None = None
    slots: bool = False
    keeps_slots: bool = False


class Deleted(_Note):
    """The data is the keys."""

    table: int
    request: RequestId | None = None


class Noted(_Note):
    table: int
    note: Note
    request: RequestId | None = None


class Dropped(_Note):
    table: int


class Doubted(_Note):
    """These tables, or with None all, may have lost changes that were acknowledged."""

    tables: list[Id] | None = None


class Trusted(_Note):
    """The operator lets the doubted tables be trained as they are."""


class LoadBegan(_Note):
    load: int
    begin: Load


class LoadPart(_Note):
    """The data is a part of a checkpoint, for the table at this position in the load."""

    load: int
    position: Count


class LoadEnded(_Note):
    load: int
    tables: list[Id] | None
    """The ids under which the load's tables are served from here on, or None if it was given up."""


class Stopped(_Note):
    """This record ends a log, so that damage to the last change is not taken for a torn record."""


Change = (
    Created
    | Start
    | UndoPart
    | Frozen
    | Settled
    | Happened
    | Assigned
    | Deleted
    | Noted
    | Dropped
    | Doubted
    | Trusted
    | LoadBegan
    | LoadPart
    | LoadEnded
    | Stopped
)
