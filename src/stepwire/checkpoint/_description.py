"""The one description of a table, for manifests, transfers and the log."""

from collections.abc import Sequence
from typing import Annotated, Self

from msgspec import Meta, Struct

from stepwire.store._settings import TableSettings
from stepwire.wire._messages import Count, Name

Clock = Annotated[int, Meta(ge=0, le=2**62)]  # No run of steps can take such a clock past 63 bits.


class TableDescription(Struct):
    """A table, or one shard of it, at one moment. Its entries travel beside this, as parts."""

    name: Name
    settings: TableSettings
    clock: Clock
    rows: Count = 0  # A delta counts the unchanged rows too.
    skipped: Clock = 0
    delta: bool = False  # The parts are changes to an earlier state of the table.

    def __post_init__(self) -> None:
        if self.skipped > self.clock:
            raise ValueError("a table cannot have skipped more steps than it has had")


class LiveTable(TableDescription):
    """A description with what only a server knows of the table."""

    id: Count = 0
    load: int = 0  # The id of the load that last replaced the table.
    uneven: bool = False  # This field and the next are as in a repair's `Report`.
    undoable: bool = False

    @classmethod
    def to_load(cls, table: TableDescription) -> Self:
        """The whole of that table, on any server."""
        return cls(table.name, table.settings, table.clock, table.rows, table.skipped)


def highest_clock(shards: Sequence[TableDescription]) -> tuple[int, int]:
    """The clock and the skips of a table whose shards may be apart, as after asynchronous steps."""
    clock = max(each.clock for each in shards)
    return clock, clock - max(each.clock - each.skipped for each in shards)
