"""What the asynchronous modes share: steps leave through an outbox, and pulls pass it."""

import logging
from time import monotonic
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client.rpc import _unfinished
from stepwire.client.rpc._call import Call
from stepwire.client.rpc._deadline import overtime
from stepwire.client.rpc._loans import note_prefetch
from stepwire.client.rpc._unfinished import Leaving
from stepwire.client.sessions._membership import Joining
from stepwire.client.sessions._outbox import Outbox
from stepwire.client.sessions._session import PendingPull, PendingStep, Session
from stepwire.wire import _checks
from stepwire.wire._errors import SessionFailed, StepTimeout, StepwireError

log = logging.getLogger("stepwire")

# A close that no batch depends on waits so long, since the servers may have been stopped first.
_CLOSE_SECONDS = 1.0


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
        self._is_unfinished = False
        self._outbox = Outbox(
            self._cluster, self._membership, merge, self._timeout, self._sender_failed, self._settle
        )
        if joining.terms.job is None:
            _unfinished.add_closer(self._cluster, self._close_unnamed)

    @property
    def step(self) -> int:
        return self._outbox.next_step

    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
        self._check()
        return self._fetch(keys, out, monotonic() + self._timeout).rows

    def prefetch(self, keys: ArrayLike, out: Any = None, *, ahead: int = 0) -> PendingPull:
        if _checks.integer("ahead", ahead, 0, 1):
            raise ValueError("ahead=1 is for Sync; in the other modes, a pull waits for no step")
        return self._prefetch(keys, out)

    def _prefetch(self, keys: ArrayLike, out: Any) -> PendingPull:
        self._check()
        call = self._route.pull(keys, out, self._by_name, self.step, own_keys=True)
        pending = PendingPull(self, call)
        deadline = monotonic() + self._timeout
        self._drop_received()
        self._prefetches.append(pending)
        note_prefetch(self._cluster.prefetches, call)
        self._await(call, pending, deadline, self._timeout, until_sent=True)
        return pending

    def commit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> int:
        return self.submit(keys, grads, lr).step

    def _close(self, timeout: float) -> None:
        super()._close(timeout)
        self._outbox.stop()
        if self._unreported is not None:
            raise self._ended()
        self._settle()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        cause: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            # After a timeout the program knows that its steps are late, and has waited enough.
            is_hopeless = self._cluster.driver.closed or isinstance(cause, StepTimeout)
            if Leaving.by(cause) is Leaving.BY_EXCEPTION and not is_hopeless:
                self._finish_steps(Leaving.BY_EXCEPTION)
        except StepwireError as failure:
            _unfinished.report([failure], cause)
        finally:
            super().__exit__(kind, cause, traceback)
        self._settle()

    def _note_unfinished(self) -> None:
        """Call this in turn, before a batch is taken."""
        if not self._is_unfinished:
            _unfinished.add(self._cluster, self._finish_steps)
            self._is_unfinished = True

    def _settle(self) -> None:
        """Lets a session that has nothing left to send or to report be collected."""
        if self._end is not None:
            _unfinished.discard(self._close_unnamed)
        if self._turn.acquire(blocking=False):
            try:
                is_sent = not self._holds_back() and self._outbox.applied == self.step
                if self._unreported is None and (is_sent or self._end is not None):
                    self._is_unfinished = False
                    _unfinished.discard(self._finish_steps)
            finally:
                self._turn.release()

    def _finish_steps(self, leaving: Leaving) -> None:
        """Has the batches applied that were taken. Other threads' pulls are not waited for."""
        timeout = leaving.patience(self._timeout)
        deadline = monotonic() + timeout
        if self._end is None:
            try:
                if self._holds_back(leaving):
                    with self._in_turn(deadline, timeout):
                        self._send()
                if not self._outbox.wait_until_applied(self._outbox.next_step, deadline):
                    raise self._outbox.overdue(timeout) if self._end is None else self._ended()
            except StepTimeout as late:
                late.message += (
                    f". Rank {self._rank}'s batches from step {self._outbox.applied} on may not "
                    "have been applied; open the session again, and go on from its step"
                )
                raise
        if self._unreported is not None:
            raise self._ended()

    def _close_unnamed(self, leaving: Leaving) -> None:
        """The next run without a name would otherwise take this one's count for its own."""
        self._finish_steps(leaving)
        try:
            self._close(min(self._timeout, _CLOSE_SECONDS))
        except SessionFailed:
            pass  # The seat is no longer ours to close, and all its batches have been applied.
        except StepwireError as failure:
            log.warning("the next session with no job may go on from this one: %s", failure)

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

    def _holds_back(self, leaving: Leaving = Leaving.CLEANLY) -> bool:
        """Whether _send() has batches that should go out when the program leaves like this."""
        return self.step > self._outbox.next_step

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
