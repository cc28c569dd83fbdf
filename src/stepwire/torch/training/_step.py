"""A model's step, which a timeout or Ctrl-C can cut short without losing a batch."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import stepwire as sw


@dataclass
class Submission:
    """What one session gets."""

    session: sw.ModelSession
    arrays: dict[str, Any]
    rates: float | dict[str, float]
    step: int | None = None  # The session's step before a try. It moves on if the batch is taken.
    wait: Callable[[float | None], object] | None = None


class Step:
    """Submits every batch, does `local` and `meanwhile`, waits, and does `afterwards`.

    What is in `local` is tried once. The rest is tried until it has been done.
    """

    def __init__(
        self,
        batches: Iterable[Submission],
        queued: bool,
        local: Iterable[Callable[[], object]],
        meanwhile: Iterable[Callable[[], object]],
        afterwards: Iterable[Callable[[], object]],
    ) -> None:
        self._unsent, self._queued = deque(batches), queued
        self._sent: deque[Callable[[float | None], object]] = deque()  # Each waits for a batch.
        self._local, self._meanwhile = deque(local), deque(meanwhile)
        self._afterwards = deque(afterwards)

    @property
    def _is_pending(self) -> bool:
        return any((self._unsent, self._local, self._meanwhile, self._sent, self._afterwards))

    def wait(self, timeout: float | None = None) -> None:
        """Carries the step on to its end. `timeout` bounds the wait for all the tables."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            while self._unsent:
                self._send(self._unsent[0])
                self._unsent.popleft()
            self._do_local()
            _work_off(self._meanwhile)
            while self._sent:
                self._sent[0](None if deadline is None else max(deadline - time.monotonic(), 0))
                self._sent.popleft()
            _work_off(self._afterwards)
        except (sw.StepTimeout, KeyboardInterrupt) as cause:
            self._do_local()  # By the next call, the gradients may be those of another batch.
            if isinstance(cause, sw.StepTimeout):
                cause.pending = self
            raise

    def _do_local(self) -> None:
        while self._local:
            self._local.popleft()()

    def _send(self, batch: Submission) -> None:
        session = batch.session
        if batch.step in (None, session.step):
            batch.step = session.step
            try:
                batch.wait = session.submit(batch.arrays, batch.rates).wait
            except sw.StepwireError as failure:
                if session.step == batch.step:
                    batch.step = None
                elif failure.pending is not None:  # The batch was taken all the same.
                    batch.wait = failure.pending.wait
                raise
        if not self._queued:
            # Ctrl-C can lose what submit() returned.
            self._sent.append(batch.wait or (lambda _: session.flush()))


def _work_off(work: deque[Callable[[], object]]) -> None:
    while work:
        work[0]()
        work.popleft()
