"""Async: each batch is queued, and applied when it arrives."""

from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client.sessions._membership import Joining
from stepwire.client.sessions._modes import Async
from stepwire.client.sessions._outbox import OutgoingStep
from stepwire.client.sessions._queued import QueuedSession, QueuedStep
from stepwire.client.sessions._session import PendingStep
from stepwire.wire._codec import read_answer
from stepwire.wire._errors import StepwireError
from stepwire.wire._messages import Status


class AsyncSession(QueuedSession):
    def __init__(self, joining: Joining, mode: Async) -> None:
        super().__init__(joining, mode.merge)
        self._staleness = mode.staleness
        self._allowed = -1  # Steps up to this one are known not to be too far ahead.

    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
        step = self.step
        rows = super().pull(keys, out)
        # With any key, a server has let the step through, and the commit need not ask again.
        if any(each.size for each in (rows.values() if isinstance(rows, dict) else [rows])):
            self._allowed = max(self._allowed, step)
        return rows

    def submit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> PendingStep:
        rates, deadline = self._rates(lr), monotonic() + self._timeout
        self._check()
        batch = self._route.copied_batches(keys, grads, self._by_name)
        with self._in_turn(deadline):
            step = self.step
            try:
                if not self._outbox.wait_for_room(deadline):
                    raise self._not_applied(QueuedStep(self, step - 1), self._timeout)
                if self._staleness is not None and step > self._allowed:
                    self._allowed = self._await_slowest(step, deadline) + self._staleness
            except StepwireError as failure:
                failure.message += f". The batch for step {step} has not been sent"
                raise
            self._raise_if_ended()
            self._note_unfinished()
            self._outbox.put(OutgoingStep(step, [batch], rates))
        return QueuedStep(self, step)

    def _await_slowest(self, step: int, deadline: float) -> int:
        """Returns the slowest open rank's step, once `step` is not too far ahead of it."""
        call = self._received(self._membership.query(step), deadline, f"step {step}")
        return 1 + min(read_answer(call.reply(shard)) for shard in range(len(self._cluster.urls)))

    def _laggards(self, status: Status) -> list[int]:
        return [rank for rank in status.awaited if rank != self._rank]
