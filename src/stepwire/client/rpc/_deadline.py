"""When a call has to end."""

from time import monotonic
from typing import NamedTuple, Self

# A call may end 10% or 0.25 s after its timeout, whichever is more, and plans on a share of that.
_OVERTIME_FRACTION = 0.7
_OVERTIME_SECONDS_MAX = 1.0


def overtime(timeout: float) -> float:
    """The seconds past a timeout for what an error needs: who is awaited, and telling the rest."""
    return min(_OVERTIME_FRACTION * max(timeout / 10, 0.25), _OVERTIME_SECONDS_MAX)


class Deadline(NamedTuple):
    """A call's requests share one deadline, so that slow answers do not add to its time."""

    at: float
    """The deadline is a time.monotonic()."""
    timeout: float

    @classmethod
    def after(cls, timeout: float) -> Self:
        return cls(monotonic() + timeout, timeout)

    @property
    def has_passed(self) -> bool:
        return monotonic() >= self.at

    def with_overtime(self) -> Self:
        return self._replace(at=self.at + overtime(self.timeout))
