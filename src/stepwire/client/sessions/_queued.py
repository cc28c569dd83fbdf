"""What the asynchronous modes share: steps leave through an outbox, and pulls pass it."""

from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client.rpc._call import Call
from stepwire.client.rpc._deadline import overtime
from stepwire.client.sessions._membership import Joining
from stepwire.client.sessions._outbox import Outbox
from stepwire.client.sessions._session import PendingPull, PendingStep, Session
from stepwire.wire._errors import SessionFailed, StepwireError


class QueuedStep(PendingStep):
    __slots__ = ("_applied", "_session", "step")

    def __init__(self, session: "QueuedSession", step: int) -> None:
        self._session, self.step = session, step
        self._applied = False  # The caller has been told that the step is applied.

    def wait(self, timeout: float | None = None) -> int:
        seconds = self._session._seconds(timeout)
        self._session._await_step(self, monotonic() + seconds, seconds)
        return self.step


class QueuedSession(Session):
    def __init__(self, joining: Joining, merge: int = 1) -> None:
        super().__init__(joining)
        self._unreported: StepwireError | None = None
        self._outbox = Outbox(
            self._cluster, self._membership, merge, self._timeout, self._sender_failed
        )

    @property
    def step(self) -> int:
        return self._outbox.next_step

    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
        self._check()
        return self._fetch(keys, out, monotonic() + self._timeout).rows

    def prefetch(self, keys: ArrayLike, out: Any = None) -> PendingPull:
        self._check()
        call = self._route.pull(keys, out, self._by_name, self.step, own_keys=True)
        pending = PendingPull(self, call)
        deadline = monotonic() + self._timeout
        self._drop_received()
        self._prefetches.append(pending)
        self._await(call, pending, deadline, self._timeout, until_sent=True)
        return pending

    def commit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> int:
        return self.submit(keys, grads, lr).step

    def close(self) -> None:
        super().close()
        if self._cluster.driver.forked:
            return
        self._outbox.stop()
        if self._unreported is not None:
            raise self._ended()

    def _fetch(self, keys: ArrayLike, out: Any, deadline: float) -> Call:
        return self._received(self._route.pull(keys, out, self._by_name, self.step), deadline)

    def _received(self, call: Call, deadline: float, what: str = "a pull") -> Call:
        try:
            self._await(call, None, deadline, self._timeout, what=what)
        finally:
            self._cluster.driver.cancel(call)
        return call

    def _check(self) -> None:
        """Raises what has happened to the session since the last call."""
        if self._cluster.driver.closed:
            self._cluster.driver.check_usable()
        self._raise_if_ended()
        if (late := self._outbox.take_lateness()) is not None:
            late.message += ". This call has done nothing"
            raise self._stays_pending(late, QueuedStep(self, self._outbox.applied))

    def _await_step(self, pending: QueuedStep, deadline: float, timeout: float) -> None:
        if self._outbox.applied <= pending.step:
            self._cluster.driver.check_usable()
            if not self._outbox.wait_until_applied(pending.step + 1, deadline):
                raise self._not_applied(pending, timeout)
        pending._applied = True

    def _not_applied(self, pending: QueuedStep, timeout: float) -> StepwireError:
        failure = None if self._end is not None else self._outbox.overdue(timeout)
        if failure is None or self._end is not None:
            return self._ended()
        return self._stays_pending(failure, pending)

    def _drain(self, deadline: float) -> None:
        """Waits until all that is in the outbox has been applied."""
        self._await_step(QueuedStep(self, self._outbox.next_step - 1), deadline, self._timeout)

    def _send(self) -> None:
        """Puts in the outbox whatever the mode has been holding back."""

    def _receive_all(self, deadline: float) -> None:
        self._send()
        self._drain(deadline)
        super()._receive_all(deadline)

    def _sender_failed(self, failure: StepwireError) -> None:
        if self._end is None:
            self._unreported = SessionFailed(failure.code, failure.message)
            self._fail(failure)
        self._outbox.stop()

    def _ended(self) -> StepwireError:
        self._outbox.join(overtime(self._timeout))  # The sender may still be telling other shards.
        first, self._unreported = self._unreported, None
        return first or super()._ended()

    def _cancel_steps(self) -> None:
        self._outbox.stop()
