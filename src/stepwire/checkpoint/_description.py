"""The one description of a table, for manifests, transfers and the log."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from stepwire.store._settings import TableSettings
from stepwire.wire._messages import Count, Lineage, Name

Clock = Annotated[int, Meta(ge=0, le=2**62)]  # No run of steps can take such a clock past 63 bits.

FIRST_STAMP = 1  # A table has this stamp from its creation or load until its first step.


class TableDescription(Struct):
    """A table, or one shard of it, at one moment. Its entries travel beside this, as parts."""

    name: Name
    settings: TableSettings
    clock: Clock
    rows: Count = 0  # A delta counts the unchanged rows too.
    skipped: Clock = 0
    delta: bool = False  # The parts are changes to an earlier state of the table.
    model: Count = 0  # Files of formats 1 and 2 have none, and their readers work one out.
    history: Count = 0

    def __post_init__(self) -> None:
        if self.skipped > self.clock:
            raise ValueError("a table cannot have skipped more steps than it has had")

    @property
    def version(self) -> str:
        return version_of(self.model, [self.history])

    @classmethod
    def of(cls, shards: Sequence["TableDescription"], **more: Any) -> Self:
        """The whole of these shards. After asynchronous steps, it has the highest clock."""
        first, clock = shards[0], max(each.clock for each in shards)
        return cls(
            first.name,
            first.settings,
            clock,
            sum(each.rows for each in shards),
            clock - max(each.clock - each.skipped for each in shards),
            model=first.model,
            history=_joint_history(each.history for each in shards),
            **more,
        )


class LiveTable(TableDescription):
    """A description with what only a server knows of the table."""

    id: Count = 0
    load: Count = 0  # This field and the next are those of its `Lineage`.
    alters: Count = 0
    stamp: Count = FIRST_STAMP  # This field and the next are as in a repair's `Report`.
    uneven: bool = False
    undoable: bool = False

    @property
    def lineage(self) -> Lineage:
        return Lineage(self.model, self.load, self.alters)


def version_of(model: int, histories: Iterable[int]) -> str:
    """A table's version, from the history of each of its shards."""
    return f"{model:016x}-{_joint_history(histories):016x}"


def _joint_history(histories: Iterable[int]) -> int:
    """A load can give this sum to one shard, and so keep the version on any number of shards."""
    return sum(histories) % 2**63
