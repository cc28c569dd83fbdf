"""Sync: a rank's steps go out one at a time, and wait for the other ranks."""

from enum import Enum, auto
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client._call import Call
from stepwire.client._session import PULL_SESSION, Joining, PendingPull, PendingStep, Session
from stepwire.wire import _checks
from stepwire.wire._errors import StepwireError


class _Doubt(Enum):
    """Which wait for a step was cut short."""

    OWN = auto()  # The caller may think that the batch was not sent, and send it again.
    PULL = auto()


class _SyncStep(PendingStep):
    __slots__ = ("_call", "_doubt", "_session")

    def __init__(self, session: Session, call: Call, step: int) -> None:
        self._session = session
        self._call: Call | None = call  # None once the step is applied.
        self._doubt: _Doubt | None = None
        self.step = step

    def wait(self, timeout: float | None = None) -> int:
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


class _SyncPull(PendingPull):
    __slots__ = ("_follows",)

    def __init__(self, session: Session, call: Call, follows: _SyncStep | None) -> None:
        self._session, self._call, self._follows = session, call, follows

    def wait(self, timeout: float | None = None) -> NDArray[np.float32]:
        seconds = self._session._seconds(timeout)
        deadline = monotonic() + seconds
        if self._follows is not None:
            self._follows._wait(deadline, seconds, _Doubt.PULL)
        self._session._await(self._call, self, deadline, seconds)
        return self._call.rows


class SyncSession(Session):
    def __init__(self, joining: Joining) -> None:
        super().__init__(joining)
        self._last: _SyncStep | None = None

    @property
    def step(self) -> int:
        return self._seat.first_step if self._last is None else self._last.step + 1

    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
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
        last, deadline = self._last, monotonic() + self._timeout
        pending = _SyncPull(self, self._begin_pull(keys, out, last, True), last)
        self._send_prefetch(pending, deadline)
        return pending

    def commit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> int:
        return self._send_step(keys, grads, lr, False).step

    def submit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> PendingStep:
        return self._send_step(keys, grads, lr, True)

    def _begin_pull(
        self, keys: ArrayLike, out: Any, last: _SyncStep | None, own_keys: bool
    ) -> Call:
        if self._end is not None:
            raise self._ended()
        if last is None:
            return self._route.pull(keys, out, PULL_SESSION, self._seat.first_step, own_keys)
        if (step_call := last._call) is not None:
            self._cluster.driver.start(step_call)  # Ctrl-C may have come before it was in line.
        return self._route.pull(keys, out, PULL_SESSION, last.step + 1, own_keys)

    def _send_step(
        self, keys: ArrayLike, grads: ArrayLike, lr: float | None, until_sent: bool
    ) -> _SyncStep:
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
            pending = _SyncStep(self, call, step)
            pending._doubt = _Doubt.OWN
            self._last = pending
            pending._wait(deadline, self._timeout, _Doubt.OWN, until_sent)
        return pending

    def _receive_all(self, deadline: float) -> None:
        if self._last is not None:
            self._last._wait(deadline, self._timeout, _Doubt.OWN)
        # If a prefetch had to be sent again after the next step, it would see that step too.
        super()._receive_all(deadline)

    def _cancel_steps(self) -> None:
        if self._last is not None and (call := self._last._call) is not None:
            self._cluster.driver.cancel(call)
