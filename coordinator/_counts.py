"""The batches that each rank of a job has had applied, for that job's next session."""

import hashlib
from collections.abc import Sequence

from stepwire.coordinator._events import Interrupted, SeatState, Started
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
    """The jobs that one table has led, by `counts_id`. One with no name goes when it finishes."""

    def __init__(self, lead: str) -> None:
        self._lead = lead
        self._jobs: dict[int, Interrupted] = {}  # The oldest job comes first.

    def of(self, job: int, rank: int) -> tuple[int, int] | None:
        """The rank's steps, and the series that they belong to."""
        return self._jobs[job].counts.get(rank) if job in self._jobs else None

    def after(self, session: Started, seats: Sequence[SeatState]) -> Interrupted:
        """A seat that nobody took in this session keeps its count from an earlier one."""
        assert session.terms is not None
        earlier = self._jobs.get(session.counts_id)
        counts = {rank: (seat.steps, seat.series) for rank, seat in enumerate(seats) if seat.ticket}
        return Interrupted(
            session.counts_id,
            earlier.counts | counts if earlier else counts,
            session.terms,
            session.others or [],
            all(seat.closed for seat in seats),
        )

    def keep(self, job: Interrupted) -> None:
        self._jobs.pop(job.counts_id, None)
        if job.is_finished and job.terms.job is None:
            return
        if len(self._jobs) >= _JOBS_MAX:  # A finished job is the least likely to come again.
            del self._jobs[max(self._jobs.values(), key=lambda each: each.is_finished).counts_id]
        self._jobs[job.counts_id] = job

    def unnamed_on(self, table: str) -> list[int]:
        return [
            job.counts_id
            for job in self._jobs.values()
            if job.terms.job is None and table in (self._lead, *job.others)
        ]

    def forget_unnamed_on(self, table: str) -> None:
        for job in self.unnamed_on(table):
            del self._jobs[job]

    def summarize(self) -> list[Interrupted]:
        return list(self._jobs.values())
