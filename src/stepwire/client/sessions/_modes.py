"""How the ranks of a session wait for each other. See docs/reference/modes.md."""

from dataclasses import dataclass

from stepwire.wire import _checks

# A frame has 16 bits for the steps that a submit includes besides its own.
MERGED_MAX = 1 << 16


def _check(mode: object, name: str, *limits: int) -> None:
    object.__setattr__(mode, name, _checks.integer(name, getattr(mode, name), *limits))


@dataclass(frozen=True)
class Sync:
    """A step is applied when every rank has sent its gradients. The bits never vary."""


@dataclass(frozen=True)
class Async:
    """`commit` queues the batch, and a background thread sends it, to be applied on arrival.

    The thread sums up to `merge` queued batches at a time. With `staleness=k`, a rank waits while
    it is more than k steps ahead of the slowest open rank.
    """

    merge: int = 1
    staleness: int | None = None

    def __post_init__(self) -> None:
        _check(self, "merge", 1, MERGED_MAX)
        if self.staleness is not None:
            _check(self, "staleness", 0)


@dataclass(frozen=True)
class HalfAsync:
    """A rank's `threads` meet at each step. Their sum is applied on arrival, and they go on."""

    threads: int

    def __post_init__(self) -> None:
        _check(self, "threads", 1)


@dataclass(frozen=True)
class Geo:
    """A rank trains copies of up to `max_rows` rows, and sends changes `every` so many steps."""

    every: int = 100
    max_rows: int = 1_000_000

    def __post_init__(self) -> None:
        _check(self, "every", 1, MERGED_MAX)
        _check(self, "max_rows", 1)


Mode = Sync | Async | HalfAsync | Geo
