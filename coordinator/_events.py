"""The changes of a table's session state, other than applied steps, as data that can be logged.

`Steps.on_event` gets each one before any reply can go out, and `SeatedSteps.replay` redoes it.
Logs keep them, so tags and field orders never change, and a new field goes last, with a default.
"""

from msgspec import Struct

from stepwire.wire._messages import Terms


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
    """A ticket has lost its seat. `Seated` implies it, so only `events()` gives this one."""

    ticket: int


class Uneven(_Event, frozen=True, tag="uneven"):
    """The last step was asynchronous. That step implies it, so only `events()` gives this one."""


Event = Started | Seated | Closed | Failed | Remembered | Fenced | Uneven
