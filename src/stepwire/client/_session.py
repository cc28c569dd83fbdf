"""One rank's session: its steps go out in order, and none is lost or doubled."""

import threading
from collections import deque
from enum import Enum, auto
from time import monotonic
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client._call import Call
from stepwire.client._driver import Outcome
from stepwire.client._remote import RemoteTable
from stepwire.client._seat import Seat
from stepwire.wire import _checks
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import SessionFailed, StepTimeout, StepwireError, error
from stepwire.wire._messages import Terms

_PULL_SESSION = int(Op.PULL_SESSION)
# A pull refused for one of these says nothing against the session.
_PASSING_CODES = ("limit_exceeded", "out_of_memory")
# Later calls repeat these. Any other becomes session_failed, or a loop that skips the batches
# that are not_finite would skip all the rest.
_LASTING_CODES = ("fenced", "state_lost")


class _Doubt(Enum):
    """Which wait for a step was cut short."""

    OWN = auto()  # The caller may think that the batch was not sent, and send it again.
    PULL = auto()


class PendingStep:
    """A step that has been submitted. Its arrays are borrowed until `wait()` returns."""

    __slots__ = ("_call", "_doubt", "_session", "step")

    def __init__(self, session: "Session", call: Call, step: int) -> None:
        self._session = session
        self._call: Call | None = call  # None once the step is applied.
        self._doubt: _Doubt | None = None
        self.step = step

    def wait(self, timeout: float | None = None) -> int:
        """Returns the step, once it is applied on every shard."""
        seconds = self._session._seconds(timeout)
        self._wait(monotonic() + seconds, seconds, _Doubt.OWN)
        return self.step

    def _wait(
        self, deadline: float, timeout: float, doubt: _Doubt, until_sent: bool = False
    ) -> None:
        if (call := self._call) is not None:
            try:
                self._session._await(call, self, deadline, timeout, until_sent)
            except BaseException:
                self._doubt = _Doubt.OWN if self._doubt is _Doubt.OWN else doubt
                raise
            if call.done:
                self._call = None
        if self._doubt is doubt or doubt is _Doubt.OWN:
            self._doubt = None


class PendingPull:
    """A pull that has been sent."""

    __slots__ = ("_call", "_follows", "_session")

    def __init__(self, session: "Session", call: Call, follows: PendingStep | None) -> None:
        self._session, self._call, self._follows = session, call, follows

    def wait(self, timeout: float | None = None) -> NDArray[np.float32]:
        """Returns the rows."""
        seconds = self._session._seconds(timeout)
        deadline = monotonic() + seconds
        if self._follows is not None:
            self._follows._wait(deadline, seconds, _Doubt.PULL)
        self._session._await(self._call, self, deadline, seconds)
        return self._call.rows


class Session:
    """One rank of a synchronous training job on one table. Get one from `Table.session()`.

    Threads may share it: their steps take turns.
    """

    def __init__(
        self, table: RemoteTable, terms: Terms, rank: int, step: int | None, timeout: float
    ) -> None:
        self._table, self._cluster, self._rank, self._timeout = table, table.cluster, rank, timeout
        self._seat = Seat(table, terms, rank, step, timeout)
        self._route = self._seat.route
        self._default_lr = table.settings.optimizer.lr
        self._last: PendingStep | None = None
        self._prefetches: deque[PendingPull] = deque()
        self._turn = threading.RLock()  # For steps, closing, and taking from `_prefetches`.
        self._end: StepwireError | None = None  # What any further use raises.
        self._closing = False

    @property
    def step(self) -> int:
        """The next step that this rank will submit."""
        return self._seat.first_step if self._last is None else self._last.step + 1

    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
        """The rows after exactly the steps submitted so far. A new key gives its initial row."""
        last, deadline = self._last, monotonic() + self._timeout
        call = self._begin_pull(keys, out, last, False)
        try:
            if last is not None and last._call is not None:
                self._cluster.driver.start(call)
                last._wait(deadline, self._timeout, _Doubt.PULL)
            self._await(call, None, deadline, self._timeout)
        except BaseException:
            self._cluster.driver.cancel(call)
            raise
        return call.rows

    def prefetch(self, keys: ArrayLike, out: Any = None) -> PendingPull:
        """Sends a pull without waiting for it. `out` is borrowed until `wait()` returns."""
        last, deadline = self._last, monotonic() + self._timeout
        pending = PendingPull(self, self._begin_pull(keys, out, last, True), last)
        if self._turn.acquire(blocking=False):
            try:
                while self._prefetches and self._prefetches[0]._call.done:
                    self._prefetches.popleft()
            finally:
                self._turn.release()
        self._prefetches.append(pending)
        self._await(pending._call, pending, deadline, self._timeout, until_sent=True)
        return pending

    def commit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> int:
        """Sends this rank's gradients, and returns the step once it is applied on every shard."""
        return self._send_step(keys, grads, lr, False).step

    def submit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> PendingStep:
        """As `commit`, but returns once the step is sent. The next step waits for this one."""
        return self._send_step(keys, grads, lr, True)

    def close(self) -> None:
        """Waits for the pending step. From then on the other ranks go on without this one."""
        if self._cluster.driver.forked:
            return
        deadline = monotonic() + self._timeout
        with self._turn:
            if self._end is not None and not self._closing:
                return
            self._receive_all(deadline)
            self._closing = True  # Until it has an answer, close() can be called again.
            self._end = error(Code.CLOSED, "the session is closed; table.session() opens another")
            try:
                self._seat.close(self.step, deadline, self._timeout)
            except StepwireError as failure:
                self._closing = isinstance(failure, StepTimeout)
                raise
            self._closing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        cause: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        elif self._end is None:
            reason = f"{kind.__name__}: {cause}".removesuffix(": ")
            message = (
                f"table {self._table.name!r}: the session has failed, because this rank aborted "
                f"it: {reason}. Start a new session to go on"
            )
            self._give_up(error(Code.SESSION_FAILED, message), reason)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Session cannot be pickled; connect() and open one in the other process")

    def __repr__(self) -> str:
        return f"<Session on {self._table.name!r}: rank {self._rank}, step {self.step}>"

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else _checks.seconds(timeout)

    def _ended(self) -> StepwireError:
        assert self._end is not None
        return type(self._end)(self._end.code, self._end.message)

    def _begin_pull(
        self, keys: ArrayLike, out: Any, last: PendingStep | None, own_keys: bool
    ) -> Call:
        if self._end is not None:
            raise self._ended()
        if last is None:
            return self._route.pull(keys, out, _PULL_SESSION, self._seat.first_step, own_keys)
        if (step_call := last._call) is not None:
            self._cluster.driver.start(step_call)  # Ctrl-C may have come before it was in line.
        return self._route.pull(keys, out, _PULL_SESSION, last.step + 1, own_keys)

    def _send_step(
        self, keys: ArrayLike, grads: ArrayLike, lr: float | None, until_sent: bool
    ) -> PendingStep:
        rate = self._default_lr if lr is None else _checks.number("lr", lr, 0)
        if self._cluster.driver.closed:
            self._cluster.driver.check_usable()
        deadline = monotonic() + self._timeout
        with self._turn:
            if self._end is not None:
                raise self._ended()
            last, step = self._last, self.step
            if last is not None and last._doubt is not None:
                raise self._still_pending(last)
            call = self._route.submit(keys, grads, step, rate)
            if self._prefetches or (last is not None and last._call is not None):
                try:
                    self._receive_all(deadline)
                except StepwireError as failure:
                    failure.message += f". The batch for step {step} has not been sent"
                    raise
            # One assignment both counts the step and keeps it, wherever Ctrl-C may land.
            pending = PendingStep(self, call, step)
            pending._doubt = _Doubt.OWN
            self._last = pending
            pending._wait(deadline, self._timeout, _Doubt.OWN, until_sent)
        return pending

    def _still_pending(self, last: PendingStep) -> StepwireError:
        failure = error(
            Code.STEP_PENDING,
            f"the wait for step {last.step} was cut short, and that step may yet be applied; call "
            "error.pending.wait() before the next one, and do not send its batch again",
        )
        failure.pending = last
        return failure

    def _receive_all(self, deadline: float) -> None:
        """Waits for the last step, and for the prefetches."""
        if self._last is not None:
            self._last._wait(deadline, self._timeout, _Doubt.OWN)
        # If one had to be sent again after the next step, it would see that step too.
        while self._prefetches:
            pending = self._prefetches[0]
            if not self._cluster.wait(pending._call, deadline):
                self._raise_if_overdue(pending._call, pending, self._timeout)
            self._prefetches.popleft()
        if self._end is not None and not self._closing:
            raise self._ended()  # Another thread gave up meanwhile.

    def _await(
        self,
        call: Call,
        pending: PendingStep | PendingPull | None,
        deadline: float,
        timeout: float,
        until_sent: bool = False,
    ) -> None:
        if not self._cluster.wait(call, deadline, until_sent):
            self._raise_if_overdue(call, pending, timeout, until_sent)
        if call.refused_by >= 0:
            raise self._refused(call, isinstance(pending, PendingStep))
        if self._end is not None and call.unanswered():
            raise self._ended()

    def _raise_if_overdue(
        self,
        call: Call,
        pending: PendingStep | PendingPull | None,
        timeout: float,
        until_sent: bool = False,
    ) -> None:
        if isinstance(pending, PendingStep):
            what = f"step {pending.step}"
            failure = self._seat.overdue(call, what, timeout, lambda at: at.awaited, "submit")
        else:  # The steps that a pull follows were awaited first, so no rank holds it up.
            failure = self._seat.overdue(call, "a pull", timeout, lambda _: [], "")
        # If the answer came while we asked who is awaited, those are the ranks of the next step.
        if self._cluster.driver.wait(call, 0, until_sent) == Outcome.REACHED:
            return
        failure.pending = pending
        if pending is not None:
            failure.message += ". It stays pending: error.pending.wait() waits again"
        raise failure

    def _refused(self, call: Call, is_step: bool) -> StepwireError:
        refusal = self._seat.refusal(call)
        code, message = refusal.code, refusal.message
        if not is_step and code in _PASSING_CODES:
            return refusal
        if self._end is None:
            end = SessionFailed(code if code in _LASTING_CODES else "session_failed", message)
            self._give_up(end, None if code == "fenced" else message)
        return SessionFailed(code, message)

    def _give_up(self, end: StepwireError, reason: str | None) -> None:
        """Ends this rank's part. With a reason, also aborts the session on every shard."""
        self._end = end
        if self._last is not None and (call := self._last._call) is not None:
            self._cluster.driver.cancel(call)
        for pending in self._prefetches.copy():
            self._cluster.driver.cancel(pending._call)
        if reason is None:
            self._seat.leave()
        else:
            self._seat.abort(reason)
