"""The batches that each rank of an interrupted job has had applied, for that job's restart."""

import hashlib
from collections.abc import Iterable, Sequence

from stepwire.coordinator._events import Interrupted, SeatState
from stepwire.wire._messages import Terms, encode

_JOBS_MAX = 16


def counts_id(terms: Terms, origins: Sequence[object]) -> int:
    """What a restart has in common with its job, or 0 in `Sync`, where the tables count."""
    if terms.mode == "sync":
        return 0
    # A job's name says that it is the same job, however it is tuned this time.
    job = terms if terms.job is None else (terms.job, terms.world)
    return 1 + int.from_bytes(hashlib.sha256(encode((job, origins))).digest()[:7])


class Counts:
    """A job is kept, by its `counts_id`, until one of its sessions is closed by every rank."""

    def __init__(self) -> None:
        self._jobs: dict[int, dict[int, tuple[int, int]]] = {}  # The oldest job comes first.

    def of(self, job: int, rank: int) -> tuple[int, int] | None:
        """The rank's steps, and the series that they belong to."""
        return self._jobs.get(job, {}).get(rank)

    def keep(self, job: int, seats: Iterable[SeatState]) -> None:
        """A seat that nobody took in this session keeps its count from an earlier one."""
        counts = {rank: (seat.steps, seat.series) for rank, seat in enumerate(seats) if seat.ticket}
        self.restore(Interrupted(job, self._jobs.pop(job, {}) | counts))

    def forget(self, job: int) -> None:
        self._jobs.pop(job, None)

    def restore(self, event: Interrupted) -> None:
        self._jobs[event.counts_id] = event.counts
        if len(self._jobs) > _JOBS_MAX:
            self.forget(next(iter(self._jobs)))

    def summarize(self) -> list[Interrupted]:
        return [Interrupted(job, counts) for job, counts in self._jobs.items()]
