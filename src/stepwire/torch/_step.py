"""One step on several tables, which a timeout can interrupt without losing or doubling a batch."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import stepwire as sw


@dataclass
class Batch:
    session: Any
    arrays: tuple[Any, ...]
    lr: float


class Step:
    """Submits every batch, does the work in `meanwhile`, waits, and does that in `afterwards`."""

    def __init__(
        self,
        batches: Iterable[Batch],
        queued: bool,
        meanwhile: Iterable[Callable[[], object]],
        afterwards: Iterable[Callable[[], object]],
    ) -> None:
        self._unsent, self._queued = deque(batches), queued
        self._sent: deque[sw.PendingStep] = deque()
        self._meanwhile, self._afterwards = deque(meanwhile), deque(afterwards)

    @property
    def _is_pending(self) -> bool:
        return any((self._unsent, self._meanwhile, self._sent, self._afterwards))

    def wait(self, timeout: float | None = None) -> None:
        """Carries the step on to its end. `timeout` bounds the wait for each table."""
        try:
            while self._unsent:
                self._send_next()
            while self._meanwhile:
                self._meanwhile.popleft()()
            while self._sent:
                self._sent[0].wait(timeout)
                self._sent.popleft()
            while self._afterwards:
                self._afterwards[0]()
                self._afterwards.popleft()
        except sw.StepTimeout as late:
            late.pending = self
            raise

    def _send_next(self) -> None:
        batch = self._unsent[0]
        before = batch.session.step
        try:
            sent = batch.session.submit(*batch.arrays, batch.lr)
        except BaseException as failure:
            if batch.session.step != before:  # The batch was taken all the same.
                self._unsent.popleft()
                if (pending := getattr(failure, "pending", None)) is not None:
                    self._sent.append(pending)
            raise
        self._unsent.popleft()
        if not self._queued:
            self._sent.append(sent)
