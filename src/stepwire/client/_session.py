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
from stepwire.client._remote import RemoteTable
from stepwire.client._seat import Seat
from stepwire.wire import _checks
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Terms

_PULL_SESSION = int(Op.PULL_SESSION)
# A pull refused for one of these says nothing against the session.
_PASSING_CODES = ("limit_exceeded", "out_of_memory")
# We only send a step after the one before it was acknowledged, so these mean a server fell behind.
_AMNESIA_CODES = ("unknown_session", "out_of_order", "uncommitted_close")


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
        self._wait(self._session._seconds(timeout), _Doubt.OWN)
        return self.step

    def _wait(self, timeout: float, doubt: _Doubt, until_sent: bool = False) -> None:
        earlier = self._doubt
        self._doubt = earlier if earlier is _Doubt.OWN else doubt
        if (call := self._call) is not None:
            self._session._await(call, self, timeout, until_sent)
            if call.done:
                self._call = None
        if self._doubt is doubt:
            self._doubt = None


class PendingPull:
    """A pull that has been sent."""

    __slots__ = ("_call", "_follows", "_session")

    def __init__(self, session: "Session", call: Call, follows: PendingStep | None) -> None:
        self._session, self._call, self._follows = session, call, follows

    def wait(self, timeout: float | None = None) -> NDArray[np.float32]:
        """Returns the rows."""
        seconds = self._session._seconds(timeout)
        if self._follows is not None:
            self._follows._wait(seconds, _Doubt.PULL)
        self._session._await(self._call, self, seconds)
        return self._call.rows


class Session:
    """One rank of a synchronous training job on one table. Get one from `Table.session()`."""

    def __init__(
        self, table: RemoteTable, terms: Terms, rank: int, step: int | None, timeout: float
    ) -> None:
        self._table, self._cluster, self._rank, self._timeout = table, table.cluster, rank, timeout
        self._seat = Seat(table, terms, rank, step, timeout)
        self._route = self._seat.route
        self._default_lr = table.settings.optimizer.lr
        self._last: PendingStep | None = None
        self._prefetches: deque[PendingPull] = deque()
        self._submitting = threading.RLock()
        self._end: StepwireError | None = None  # What any further use raises.
        self._closing = False

    @property
    def step(self) -> int:
        """The next step that this rank will submit."""
        return self._seat.first_step if self._last is None else self._last.step + 1

    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
        """The rows after exactly the steps submitted so far. A new key gives its initial row."""
        call = self._begin_pull(keys, out, own_keys=False)
        try:
            last = self._last
            if last is not None and last._call is not None:
                self._cluster.driver.start(call)
                last._wait(self._timeout, _Doubt.PULL)
            self._await(call, None, self._timeout)
        except BaseException:
            self._cluster.driver.cancel(call)
            raise
        return call.rows

    def prefetch(self, keys: ArrayLike, out: Any = None) -> PendingPull:
        """Sends a pull without waiting for it. `out` is borrowed until `wait()` returns."""
        call = self._begin_pull(keys, out, own_keys=True)
        while self._prefetches and self._prefetches[0]._call.done:
            self._prefetches.popleft()
        pending = PendingPull(self, call, self._last)
        self._prefetches.append(pending)
        self._await(call, pending, self._timeout, until_sent=True)
        return pending

    def commit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> int:
        """Sends this rank's gradients, and returns the step once it is applied on every shard."""
        pending = self._begin_step(keys, grads, lr)
        pending._wait(self._timeout, _Doubt.OWN)
        return pending.step

    def submit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> PendingStep:
        """As `commit`, but returns once the step is sent. The next step waits for this one."""
        pending = self._begin_step(keys, grads, lr)
        pending._wait(self._timeout, _Doubt.OWN, until_sent=True)
        return pending

    def close(self) -> None:
        """Waits for the pending step. From then on the other ranks go on without this one."""
        if self._cluster.driver.forked or (self._end is not None and not self._closing):
            return
        if self._last is not None:
            self._last.wait()
        self._receive_prefetches()
        self._end = error(Code.CLOSED, "the session is closed; open another with table.session()")
        self._closing = True  # Until it succeeds, close() can be called again.
        self._seat.close(self.step, self._timeout)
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
            self._give_up(error(Code.SESSION_FAILED, f"this rank aborted it: {reason}"), reason)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Session cannot be pickled; connect() and open one in the other process")

    def __repr__(self) -> str:
        return f"<Session on {self._table.name!r}: rank {self._rank}, step {self.step}>"

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else _checks.seconds(timeout)

    def _ended(self) -> StepwireError:
        assert self._end is not None
        return type(self._end)(self._end.code, self._end.message)

    def _begin_pull(self, keys: ArrayLike, out: Any, own_keys: bool) -> Call:
        if self._end is not None:
            raise self._ended()
        last = self._last
        if last is None:
            return self._route.pull(keys, out, _PULL_SESSION, self._seat.first_step, own_keys)
        if last._call is not None:
            self._cluster.driver.start(last._call)  # Ctrl-C may have come before it was in line.
        return self._route.pull(keys, out, _PULL_SESSION, last.step + 1, own_keys)

    def _begin_step(self, keys: ArrayLike, grads: ArrayLike, lr: float | None) -> PendingStep:
        rate = self._default_lr if lr is None else _checks.number("lr", lr, 0)
        if self._cluster.driver.closed:
            self._cluster.driver.check_usable()
        with self._submitting:
            if self._end is not None:
                raise self._ended()
            last, step = self._last, self.step
            if last is not None and last._doubt is not None:
                raise self._still_pending(last)
            call = self._route.submit(keys, grads, step, rate)
            if last is not None and last._call is not None:
                self._await_before(last)
            if self._prefetches:
                self._receive_prefetches()
            # One assignment both counts the step and keeps it, wherever Ctrl-C may land.
            pending = PendingStep(self, call, step)
            pending._doubt = _Doubt.OWN
            self._last = pending
        return pending

    def _await_before(self, last: PendingStep) -> None:
        try:
            last.wait()
        except StepwireError as failure:
            failure.message += f". The batch for step {last.step + 1} has not been sent"
            raise

    def _still_pending(self, last: PendingStep) -> StepwireError:
        failure = error(
            Code.STEP_PENDING,
            f"the wait for step {last.step} was cut short, and that step may yet be applied; call "
            "error.pending.wait() before the next one, and do not send the same batch again",
        )
        failure.pending = last
        return failure

    def _receive_prefetches(self) -> None:
        # If one had to be sent again after the next step, it would see that step too.
        while self._prefetches:
            pending = self._prefetches[0]
            if not self._cluster.wait(pending._call, monotonic() + self._timeout):
                raise self._overdue(pending._call, pending, self._timeout)
            self._prefetches.popleft()

    def _await(
        self,
        call: Call,
        pending: PendingStep | PendingPull | None,
        timeout: float,
        until_sent: bool = False,
    ) -> None:
        if not self._cluster.wait(call, monotonic() + timeout, until_sent):
            raise self._overdue(call, pending, timeout)
        if call.refused_by >= 0:
            raise self._refused(call, isinstance(pending, PendingStep))
        if self._end is not None and call.unanswered():
            raise self._ended()

    def _overdue(
        self, call: Call, pending: PendingStep | PendingPull | None, timeout: float
    ) -> StepwireError:
        what = f"step {pending.step}" if isinstance(pending, PendingStep) else "a pull"
        failure = self._seat.overdue(call, what, timeout)
        failure.pending = pending
        if pending is not None:
            failure.message += ". It stays pending: error.pending.wait() waits again"
        return failure

    def _refused(self, call: Call, is_step: bool) -> StepwireError:
        failure = self._cluster.refusal(call)
        if failure.code in _AMNESIA_CODES:
            failure = error(
                Code.STATE_LOST,
                f"the server has lost a session or step that it acknowledged: {failure.message}",
            )
        if self._end is None and (is_step or failure.code not in _PASSING_CODES):
            self._give_up(failure, None if failure.code == "fenced" else failure.message)
        return failure

    def _give_up(self, failure: StepwireError, reason: str | None) -> None:
        """Ends this rank's part. With a reason, also aborts the session on every shard."""
        self._end = failure
        if self._last is not None and self._last._call is not None:
            self._cluster.driver.cancel(self._last._call)
        while self._prefetches:
            self._cluster.driver.cancel(self._prefetches.pop()._call)
        if reason is None:
            self._seat.leave()
        else:
            self._seat.abort(reason)
