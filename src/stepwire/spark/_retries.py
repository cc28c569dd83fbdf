"""Which try of a run the ranks' reports are for, and the step at which the next one goes on."""

import contextlib

import msgspec

import stepwire as sw
from stepwire.spark._tracker import RankTracker, Report


class Tries:
    def __init__(self, world: int, rows: int) -> None:
        self._world, self._rows = world, rows
        self.trackers: list[RankTracker] = []

    def begin(self) -> RankTracker:
        self.trackers.append(RankTracker(self._world, self._rows))
        return self.trackers[-1]

    def handle(self, body: bytes) -> bytes:
        """A rank that has outlived its try hears from that try's tracker, which has stopped."""
        report = msgspec.json.decode(body, type=Report)
        return msgspec.json.encode(self.trackers[report.retry].handle(report))

    def abort_sessions(self, client: sw.Client) -> None:
        """The next run must not join a session, and complete a step with this run's gradients."""
        names = {name for report in self.trackers[-1].reports() for name in report.first_steps}
        with contextlib.suppress(sw.StepwireError):  # A server that is gone has no sessions.
            for name in sorted(names):
                client.table(name).abort(keep_counts=True)

    def steps_done(self, client: sw.Client) -> dict[str, int]:
        """How many of the run's steps each of its tables has. Abort the sessions first."""
        first_steps: dict[str, int] = {}
        for report in (each for tracker in self.trackers for each in tracker.reports()):
            for name, step in report.first_steps.items():
                if step is not None:
                    first_steps[name] = min(step, first_steps.get(name, step))
        return {name: client.table(name).step - step for name, step in first_steps.items()}
