"""What the driver knows of the ranks, from the reports that they send it.

Spark delivers an accumulator only when its task ends, and tells of one failure among many, so
progress and the cause of a failure come this way.
"""

import threading
import time
from typing import Any

from msgspec import Struct

HANDLER = "spark-report"


class Failure(Struct):
    traceback: str
    # An echo may only follow from another rank's failure, which is then the one to show.
    is_echo: bool


class Report(Struct):
    rank: int
    attempt: int  # Spark's id for this run of the task.
    retry: int  # How many of stepwire's own tries came before this one.
    rows: int | None = None  # The rank reports its rows once it has read them all.
    sums: dict[str, Any] = {}
    # The tables of the rank's sessions. If the run may be retried, each has its first step.
    first_steps: dict[str, int | None] = {}
    failure: Failure | None = None
    ended: bool = False


class Orders(Struct):
    go: bool = False
    stop: str | None = None


class RankTracker:
    def __init__(self, world: int, rows: int) -> None:
        self._world, self._rows = world, rows
        self._changed = threading.Condition()
        self._reports: dict[int, Report] = {}
        self._failures: dict[int, Failure] = {}  # Failures stay in the order of their arrival.
        self._loaded: dict[int, int] = {}
        self._stop: str | None = None
        self.started = self.has_wrong_rows = False
        self.stopped_at: float | None = None

    def handle(self, report: Report) -> Orders:
        with self._changed:
            self._note(report)
            self._changed.notify_all()
            return Orders(self.started and not self._stop, self._stop)

    def _note(self, report: Report) -> None:
        if self._reports.setdefault(report.rank, report).attempt != report.attempt:
            self.stop(f"Spark started rank {report.rank} a second time")
            return
        self._reports[report.rank] = report
        if report.failure is not None:
            # After a stop for any other reason, what the ranks raise says nothing new.
            if self._stop is None or self._failures:
                self._failures.setdefault(report.rank, report.failure)
            self.stop(f"rank {report.rank} failed")
        if report.rows is not None and not self.started and self._stop is None:
            self._loaded[report.rank] = report.rows
            if len(self._loaded) == self._world:
                if (rows := sum(self._loaded.values())) == self._rows:
                    self.started = True
                else:
                    self.has_wrong_rows = True
                    self.stop(
                        f"the ranks got {rows:,} rows in place of {self._rows:,}, so the DataFrame "
                        "changes when it is computed again; write it out, and train on the copy"
                    )

    def stop(self, reason: str) -> None:
        with self._changed:
            if self._stop is None:
                self._stop, self.stopped_at = reason, time.monotonic()

    def cause(self) -> str | None:
        with self._changed:
            if not self._failures:
                return self._stop
            rank, failure = min(self._failures.items(), key=lambda pair: pair[1].is_echo)
            return f"rank {rank} failed:\n\n{failure.traceback}"

    def reports(self) -> list[Report]:
        with self._changed:
            return list(self._reports.values())

    def wait_for_ends(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: all(r.ended for r in self._reports.values()), timeout)
