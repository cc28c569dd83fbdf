"""What a table's `Steps` take, and the state that they offer.

Logs keep each `Event`, so tags and field orders never change, and a new field goes last, with a
default. A `TableEvent` is never logged by itself: a repair or a load implies it.
"""

from typing import NamedTuple

from msgspec import Struct

from stepwire.wire._messages import Count, Rank, Terms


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
    # The session's other tables. A raw session has None, and so has one of release 0.1.0.
    others: list[str] | None = None
    generation: int = 0
    counts_id: int = 0  # When the session is over, its counts are kept under this, unless 0.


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
    """Every shard has the steps before this one, as a rank has said or its next chunk shows."""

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
    """A ticket has lost its seat. `Seated` implies it, so only a summary has this event."""

    ticket: int


class Interrupted(_Event, frozen=True, tag="interrupted"):
    """A job may go on. The end of its session implies that, so only a summary has this event."""

    counts_id: int
    counts: dict[Rank, tuple[Count, int]]  # Each rank has its seat's steps and series.
    terms: Terms
    others: list[str]
    is_finished: bool  # Every rank closed the job's last session.


class Forgot(_Event, frozen=True, tag="forgot"):
    """The jobs with no name that trained this table, the lead or another, will not go on."""

    table: str


class Uneven(_Event, frozen=True, tag="uneven"):
    """The last step was asynchronous. Logs of format 1 have this in place of a `RepairState`."""


class RepairState(_Event, frozen=True, tag="standing"):
    """What a table's steps and repairs have left, in a summary. See core/repair_state.hpp."""

    uneven: bool = False
    stamp: int = 0  # Without a history, this is a stamp of another kind, and is not used.
    undo_session: int = 0  # The session that made the last step, while that can be undone.
    undo_is_skip: bool = False
    epoch: int = 0
    frozen: bool = False
    generation: int = 0
    history: int | None = None
    undone_history: int = 0
    undone_stamp: int = 0


Event = (
    Started
    | Seated
    | Closed
    | Ended
    | Confirmed
    | Failed
    | Remembered
    | Fenced
    | Interrupted
    | Forgot
    | Uneven
    | RepairState
)


class Froze(Struct, frozen=True):
    epoch: int


class Undid(Struct, frozen=True):
    """A repair takes the last step back."""


class Kept(Struct, frozen=True):
    """A repair has found the last step on every shard."""


class Levelled(Struct, frozen=True):
    """A repair brings the table up to the others, by empty steps or skips."""

    clock: int
    skipped: int


class Thawed(Struct, frozen=True):
    """A repair ends. With `resend`, the session that the table leads drops its chunks."""

    resend: bool


class Replaced(Struct, frozen=True):
    """The table has other rows now, which have had so many steps."""

    clock: int
    skipped: int
    history: int
    stamp: int
    uneven: bool


class Edited(Struct, frozen=True):
    """Something other than a step has changed the rows. No other change has this `id`."""

    id: int


TableEvent = Froze | Undid | Kept | Levelled | Thawed | Replaced | Edited


class SteppedTable(NamedTuple):
    table: int
    clock: int  # The table's clock before the step.
    rows: int
    dim: int
    learning_rate: float
    is_skipped: bool
    is_undoable: bool


class Stepped(NamedTuple):
    """A step that a journal has kept. Its data is every table's keys, and then their sums."""

    lead: int
    session: int
    step: int
    stamp: int
    rank: int
    divisor: int
    adds: bool
    tables: list[SteppedTable]


class SeatState(Struct, frozen=True):
    """A rank's place in a session. core/roster.hpp describes the fields."""

    ticket: int
    client: int
    closed: bool
    steps: int
    series: int


class Presence(Struct, frozen=True):
    """How a seat's holder is connected, which no restart keeps."""

    connection: int
    connected: bool


class SessionState(Struct, frozen=True):
    started: Started  # This event would start the session at its present step.
    seats: list[SeatState]
    failure: int


class StepsState(Struct, frozen=True):
    """All that a table's steps keep, other than chunks, pauses and connections."""

    clock: int
    skipped: int
    lead: str
    repair: RepairState
    fenced: list[int]
    interrupted: list[Interrupted]
    past_sessions: list[Remembered]
    latest: SessionState | None  # The session that the table leads, if that is live or has failed.
