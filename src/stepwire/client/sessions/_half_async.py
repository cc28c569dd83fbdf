"""HalfAsync: a rank's threads meet at each step, and their sum is applied when it arrives."""

import os
import queue
import sys
import threading
import weakref
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire._waits._locks import Holding
from stepwire.client.rpc._unfinished import Leaving
from stepwire.client.sessions._membership import Joining
from stepwire.client.sessions._modes import HalfAsync
from stepwire.client.sessions._outbox import Batch, OutgoingStep
from stepwire.client.sessions._queued import QueuedSession, QueuedStep
from stepwire.client.sessions._session import PendingStep
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepTimeout, StepwireError, error

_ENDS_OF_DATA = StopIteration, StopAsyncIteration, GeneratorExit, EOFError, queue.Empty


class _Member:
    """A thread's part in the barrier. Only that thread's local storage holds it."""

    def __init__(self, session: "HalfAsyncSession") -> None:
        self._session, self._process = weakref.ref(session), os.getpid()
        self.last: QueuedStep | None = None
        self.in_doubt = False  # The thread's commit of `last` was cut short.
        self.finished_in: int | None = None  # The thread finished in this generation.

    def __del__(self) -> None:
        # A fork ends the other threads too, and one of them may have held the lock.
        session = self._session() if self._process == os.getpid() else None
        if session is not None and self.finished_in is None:
            session._finish(self)


class HalfAsyncSession(QueuedSession):
    def __init__(self, joining: Joining, mode: HalfAsync) -> None:
        super().__init__(joining)
        self._threads = mode.threads
        self._local = threading.local()
        # `_turn` guards the rest. Once all the threads have finished, a new generation starts.
        self._generation = self._finished = 0
        self._arrived: list[Batch] = []
        self._arrived_rates = self._default_rates
        self._counted_twice = 0  # So many threads have finished since they submitted this step.

    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
        self._check()
        deadline, member = monotonic() + self._timeout, getattr(self._local, "member", None)
        if member is not None and member.last is not None:
            self._await_step(QueuedStep(self, member.last.step), deadline, self._timeout)
        return self._fetch(keys, out, deadline).rows

    def commit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> int:
        deadline = monotonic() + self._timeout
        pending = self._arrive(keys, grads, lr, deadline, True)
        self._await_step(pending, deadline, self._timeout)
        return pending.step

    def submit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> PendingStep:
        return self._arrive(keys, grads, lr, monotonic() + self._timeout, False)

    def finish_thread(self) -> None:
        if self._cluster.driver.forked:
            return
        cause = sys.exception()
        if Leaving.by(cause) is Leaving.BY_EXCEPTION and not isinstance(cause, _ENDS_OF_DATA):
            # The count would run on without this thread's batches, and a restart would skip them.
            message = (
                f"{self._title}: the session has failed, because a thread of rank {self._rank} "
                f"called finish_thread() during {cause!r}; if that only ends the thread's data, "
                "call it after the except block. Start a new session to go on"
            )
            with Holding(self._turn):
                self._note_unfinished()
                self._sender_failed(error(Code.SESSION_FAILED, message))
        else:
            self._finish(self._member())

    def _member(self) -> _Member:
        if not hasattr(self._local, "member"):
            self._local.member = _Member(self)
        member: _Member = self._local.member
        return member

    def _arrive(
        self, keys: ArrayLike, grads: ArrayLike, lr: float | None, deadline: float, waits: bool
    ) -> QueuedStep:
        rates = self._rates(lr)
        self._check()
        batch = self._route.copied_batches(keys, grads, self._by_name)
        if (member := getattr(self._local, "member", None)) and member.last is not None:
            if member.in_doubt and not member.last._applied:
                raise self._still_pending(member.last)
            try:
                self._await_step(member.last, deadline, self._timeout)
            except StepwireError as failure:
                failure.message += ". This batch has not been sent"
                raise
        with self._in_turn(deadline):
            self._raise_if_ended()
            rates = self._agreed(rates, batch)
            member = self._member()
            if member.finished_in == self._generation:
                self._finished -= 1
            pending = QueuedStep(self, self.step)
            member.last, member.in_doubt, member.finished_in = pending, waits, None
            self._note_unfinished()
            self._arrived_rates = rates
            self._arrived.append(batch)
            self._send_if_complete()
        return pending

    def _agreed(self, rates: dict[str, float], batch: Batch) -> dict[str, float]:
        """The step's rates, once this batch has joined those of the threads that came before."""
        for name in batch:
            earlier = self._arrived_rates[name]
            if rates[name] != earlier and any(name in each for each in self._arrived):
                table = f" of table {name!r}" if self._by_name else ""
                raise ValueError(
                    f"lr is {rates[name]:g}, but another thread gave {earlier:g} for step "
                    f"{self.step}{table}; the threads of a rank must agree"
                )
        return self._arrived_rates | {name: rates[name] for name in batch}

    def _finish(self, member: _Member) -> None:
        with Holding(self._turn):
            if member.finished_in == self._generation:
                return
            member.finished_in = self._generation
            self._finished += 1
            if member.last is not None and member.last.step == self.step:
                self._counted_twice += 1
            self._send_if_complete()
            if self._finished >= self._threads:
                self._generation, self._finished = self._generation + 1, 0

    def _absent(self) -> int:
        return self._threads - self._finished - len(self._arrived) + self._counted_twice

    def _send_if_complete(self) -> None:
        if self._absent() <= 0:
            self._send()

    def _holds_back(self, leaving: Leaving = Leaving.CLEANLY) -> bool:
        # A step that lacks some threads' batches would count, so a restart would pass over them.
        return bool(self._arrived) and leaving is Leaving.CLEANLY

    def _send(self) -> None:
        if self._arrived:
            batches, self._arrived, self._counted_twice = self._arrived, [], 0
            self._outbox.put(OutgoingStep(self.step, batches, self._arrived_rates))

    def _not_applied(self, pending: QueuedStep, timeout: float) -> StepwireError:
        if self._end is not None or pending.step < self.step:
            return super()._not_applied(pending, timeout)
        absent = self._absent()
        failure = StepTimeout(
            "timeout",
            f"{self._title}: step {pending.step} did not finish within {timeout:g} s: "
            f"{absent} of rank {self._rank}'s {self._threads} threads sent no batch for it; a "
            "thread that has no more must end, or call session.finish_thread()",
        )
        return self._stays_pending(failure, pending)
