"""The changes of a table's session state, other than applied steps, as data that can be logged.

`Steps.on_event` gets each one before any reply can go out, and `_replay.redo` redoes it.
Logs keep them, so tags and field orders never change, and a new field goes last, with a default.
"""

from msgspec import Struct

from stepwire.wire._messages import Terms


class SeatState(Struct, frozen=True):
    """A rank's place in a session. core/roster.hpp describes the fields."""

    ticket: int
    client: int
    connection: int
    connected: bool
    closed: bool
    steps: int
    series: int


class _Event(Struct, frozen=True, array_like=True):
    pass


class Started(_Event, frozen=True, tag="started"):
    """A session begins. A raw one has no terms."""

    session: int
    world: int
    dim: int
    learning_rate: float
    divisor: int
    committed: int
    terms: Terms | None
    others: list[str] | None = None  # Its other tables. None if its ranks speak frames version 1.
    generation: int = 0


class Seated(_Event, frozen=True, tag="seated"):
    """A seat is taken, and its last holder fenced."""

    rank: int
    ticket: int
    client: int
    steps: int
    series: int


class Closed(_Event, frozen=True, tag="closed"):
    """A rank closes. The last one ends the session."""

    rank: int


class Ended(_Event, frozen=True, tag="ended"):
    """The live session ends before all its ranks have closed, as it is over on another shard."""


class Confirmed(_Event, frozen=True, tag="confirmed"):
    """A rank says that every shard has the steps before this one."""

    step: int


class Failed(_Event, frozen=True, tag="failed"):
    """The live session fails."""

    code: int
    cause: str


class Remembered(_Event, frozen=True, tag="remembered"):
    """An id other than the present session's is of one that has ended or, with a cause, failed."""

    session: int
    committed: int
    cause: str | None


class Fenced(_Event, frozen=True, tag="fenced"):
    """A ticket has lost its seat. `Seated` implies it, so only `summarize()` gives this one."""

    ticket: int


class Uneven(_Event, frozen=True, tag="uneven"):
    """The last step was asynchronous. Logs of format 1 have this in place of a `RepairState`."""


class RepairState(_Event, frozen=True, tag="standing"):
    """What a table's steps and repairs have left. core/member.hpp describes the fields."""

    uneven: bool = False
    stamp: int = 0
    undo_session: int = 0
    undo_is_skip: bool = False
    epoch: int = 0
    frozen: bool = False
    generation: int = 0


Event = (
    Started
    | Seated
    | Closed
    | Ended
    | Confirmed
    | Failed
    | Remembered
    | Fenced
    | Uneven
    | RepairState
)
