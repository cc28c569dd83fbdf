"""One rank's session, in any mode: its calls, its end, and what it makes of a refusal."""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from functools import partial
from time import monotonic
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire._waits._locks import Holding
from stepwire.client.rpc._call import Call
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._driver import Outcome
from stepwire.client.rpc._route import not_in_session
from stepwire.client.rpc._unfinished import Leaving
from stepwire.client.sessions._membership import Joining, Membership
from stepwire.wire import _checks
from stepwire.wire._codes import Code
from stepwire.wire._errors import SessionFailed, StepTimeout, StepwireError, error
from stepwire.wire._messages import Status

# A pull that is refused with one of these codes says nothing against the session.
_PASSING_CODES = ("limit_exceeded", "out_of_memory")
# Later calls repeat these codes. Any other becomes session_failed, so that a loop that skips the
# batches that are not_finite does not skip all the rest.
_LASTING_CODES = ("fenced", "state_lost")
STAYS_PENDING = ". It stays pending: error.pending.wait() waits again"


class PendingStep:
    """A step that has been submitted. In `Sync`, its arrays are borrowed until `wait()` returns."""

    __slots__ = ()
    step: int

    def wait(self, timeout: float | None = None) -> int:
        """Returns the step, once it is applied on every shard."""
        raise NotImplementedError


class PendingPull:
    """A pull that has been sent."""

    __slots__ = ("_call", "_is_cancelled", "_session")

    def __init__(self, session: "Session", call: Call) -> None:
        self._session, self._call, self._is_cancelled = session, call, False

    def wait(self, timeout: float | None = None) -> NDArray[np.float32]:
        """Returns the rows."""
        self._check_not_cancelled()
        seconds = self._session._seconds(timeout)
        self._session._await(self._call, self, monotonic() + seconds, seconds)
        self._check_not_cancelled()  # Another thread's cancel() ends the wait.
        return self._call.rows

    def cancel(self) -> None:
        """Gives the pull up. Its `out` is then the caller's again, with any rows in it."""
        self._is_cancelled = True
        self._session._cluster.driver.cancel(self._call)

    def _check_not_cancelled(self) -> None:
        if self._is_cancelled:
            raise RuntimeError("this prefetch has been cancelled; pull the keys again")

    def _is_received(self) -> bool:
        return self._call.done


class Session(ABC):
    """One rank of a training job on one table. Get one from `Table.session()`.

    Threads may share it. The calls are described for `Sync`; see docs/reference/modes.md.
    """

    def __init__(self, joining: Joining) -> None:
        self._rank, self._timeout, self._by_name = joining.rank, joining.timeout, joining.by_name
        self._cluster = joining.tables[0].cluster
        self._membership = Membership(joining)
        self._route, self._title = self._membership.route, self._membership.title
        self._default_rates = {each.name: each.settings.optimizer.lr for each in joining.tables}
        self._prefetches: deque[PendingPull] = deque()
        self._turn = threading.RLock()  # Steps, closing and taking from `_prefetches` hold this.
        self._end: StepwireError | None = None  # Any further use raises this error.
        self._closing = False

    @property
    @abstractmethod
    def step(self) -> int:
        """The next step that this rank will submit."""

    @property
    def partial_steps(self) -> range:
        """Outside `Sync`: this rank's steps that had reached only some shards when it opened."""
        return self._membership.partial_steps

    @abstractmethod
    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
        """The rows after exactly the steps submitted so far. A new key gives its initial row."""

    @abstractmethod
    def prefetch(self, keys: ArrayLike, out: Any = None, *, ahead: int = 0) -> PendingPull:
        """Sends a pull without waiting for it. `out` is borrowed until `wait()` returns.

        With `ahead=1`, in `Sync`, the rows are those after this rank's next step. They travel
        now, and those that change travel again behind the step.
        """

    @abstractmethod
    def commit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> int:
        """Sends this rank's gradients, and returns the step once it is applied on every shard."""

    @abstractmethod
    def submit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> PendingStep:
        """As `commit`, but returns once the step is sent. The next step waits for this one."""

    def flush(self) -> None:
        """Returns once every step that this rank has submitted is applied on every shard."""
        self._cluster.driver.check_usable()
        deadline = monotonic() + self._timeout
        with self._in_turn(deadline):
            self._raise_if_ended()
            self._receive_all(deadline)
            self._membership.confirm(self._acknowledged(), Deadline(deadline, self._timeout))

    def finish_thread(self) -> None:  # noqa: B027
        """Says that this thread has no more batches, so that `HalfAsync` does not wait for it."""

    def close(self) -> None:
        """Waits for the pending steps. From then on the other ranks go on without this one."""
        if not self._cluster.driver.forked:
            self._close(self._timeout)

    def _close(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        with self._in_turn(deadline, timeout):
            if self._end is not None and not self._closing:
                return
            self._receive_all(deadline)
            self._closing = True  # Until it has an answer, close() can be called again.
            opener = "client" if self._by_name else "table"
            self._end = error(
                Code.CLOSED, f"the session is closed; {opener}.session() opens another"
            )
            try:
                self._membership.close(self.step, Deadline(deadline, timeout))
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
        if kind is None or (cause is not None and Leaving.by(cause) is Leaving.CLEANLY):
            self.close()
        elif self._end is None:
            reason = f"{kind.__name__}: {cause}".removesuffix(": ")
            message = (
                f"{self._title}: the session has failed, because this rank aborted "
                f"it: {reason}. Start a new session to go on"
            )
            self._give_up(error(Code.SESSION_FAILED, message), reason)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Session cannot be pickled; connect() and open one in the other process")

    def __repr__(self) -> str:
        return f"<Session on {self._title.partition(' ')[2]}: rank {self._rank}, step {self.step}>"

    def _in_turn(self, deadline: float, timeout: float | None = None) -> Holding:
        """Takes `_turn`, which a thread that began later may hold until its own deadline."""
        return Holding(self._turn, deadline, partial(self._turn_was_kept, timeout))

    def _turn_was_kept(self, timeout: float | None) -> StepwireError:
        return error(
            Code.TIMEOUT,
            f"{self._title}: another thread's call kept rank {self._rank}'s "
            f"session for {self._timeout if timeout is None else timeout:g} s, so this one has "
            "done nothing; that call's error says what it waited for",
        )

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else _checks.seconds(timeout)

    def _rates(self, lr: float | Mapping[str, float] | None) -> dict[str, float]:
        """Every table's learning rate for a step."""
        if lr is None:
            return self._default_rates
        if not (self._by_name and isinstance(lr, Mapping)):
            return dict.fromkeys(self._default_rates, _checks.number("lr", lr, 0))
        rates = self._default_rates.copy()
        for name, rate in lr.items():
            if name not in rates:
                raise not_in_session(name, rates)
            if rate is not None:
                rates[name] = _checks.number(f"lr[{name!r}]", rate, 0)
        return rates

    def _acknowledged(self) -> int:
        """How many synchronous steps every shard is known to have."""
        return 0

    def _ended(self) -> StepwireError:
        assert self._end is not None
        return type(self._end)(self._end.code, self._end.message)

    def _raise_if_ended(self) -> None:
        if self._end is not None:
            raise self._ended()

    def _drop_received(self) -> None:
        if self._turn.acquire(blocking=False):
            try:
                while self._prefetches and self._prefetches[0]._is_received():
                    self._prefetches.popleft()
            finally:
                self._turn.release()

    def _still_pending(self, last: PendingStep) -> StepwireError:
        failure = error(
            Code.STEP_PENDING,
            f"the wait for step {last.step} was cut short, and that step may yet be applied; call "
            "error.pending.wait() before the next one, and do not send its batch again",
        )
        failure.pending = last
        return failure

    def _stays_pending(
        self, failure: StepwireError, pending: PendingStep | PendingPull
    ) -> StepwireError:
        failure.pending = pending
        failure.message += STAYS_PENDING
        return failure

    def _receive_all(self, deadline: float) -> None:
        """Waits for the prefetches. Each mode first waits for its steps."""
        while self._prefetches:
            pending = self._prefetches[0]
            if not self._cluster.wait(pending._call, deadline):
                self._raise_if_overdue(pending._call, pending, Deadline(deadline, self._timeout))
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
        what: str = "a pull",
    ) -> None:
        is_step = isinstance(pending, PendingStep)
        if isinstance(pending, PendingStep):
            what = f"step {pending.step}"
        if not (
            self._cluster.wait(call, deadline, True)
            if until_sent
            else self._membership.awaited.wait(call, what, deadline)
        ):
            self._raise_if_overdue(call, pending, Deadline(deadline, timeout), until_sent, what)
        if call.refused_by >= 0 and not (is_step and call.has_met_a_repair()):
            raise self._refused(self._membership.refusal(call), is_step, deadline)
        if self._end is not None and call.unanswered():
            raise self._ended()

    def _raise_if_overdue(
        self,
        call: Call,
        pending: PendingStep | PendingPull | None,
        deadline: Deadline,
        until_sent: bool = False,
        what: str = "a pull",
    ) -> None:
        overdue = self._membership.awaited.overdue
        if isinstance(pending, PendingStep):
            failure = overdue(call, what, deadline, lambda at: at.awaited, "submit")
        else:
            failure = overdue(call, what, deadline, self._laggards, "catch up")
        # If the answer came while we asked who is awaited, those are the ranks of the next step.
        if self._cluster.driver.wait(call, 0, until_sent) == Outcome.REACHED:
            return
        raise failure if pending is None else self._stays_pending(failure, pending)

    def _laggards(self, status: Status) -> list[int]:
        """The ranks that hold up a pull. In `Sync`, the steps before it were awaited first."""
        return []

    def _refused(self, refusal: StepwireError, is_step: bool, deadline: float) -> StepwireError:
        if not is_step and refusal.code in _PASSING_CODES:
            return refusal
        if self._end is None:
            self._fail(refusal, deadline)
        return SessionFailed(refusal.code, refusal.message)

    def _fail(self, cause: StepwireError, deadline: float = math.inf) -> None:
        code, message = cause.code, cause.message
        end = SessionFailed(code if code in _LASTING_CODES else "session_failed", message)
        self._give_up(end, None if code == "fenced" else message, deadline)

    @abstractmethod
    def _cancel_steps(self) -> None: ...

    def _give_up(self, end: StepwireError, reason: str | None, deadline: float = math.inf) -> None:
        """Ends this rank's part. With a reason, also aborts the session on every shard."""
        self._end = end
        self._cancel_steps()
        for pending in self._prefetches.copy():
            self._cluster.driver.cancel(pending._call)
        if reason is None:
            self._membership.leave(deadline)
        else:
            self._membership.abort(reason, deadline, self._acknowledged())
