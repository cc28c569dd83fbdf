"""A rank's steps on their way out, and the background thread that sends them in order."""

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwire._waits import next_slice
from stepwire._waits._locks import Condition
from stepwire.client.rpc._arrays import STILL_OPEN
from stepwire.client.rpc._call import Call
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.sessions._local import Merger
from stepwire.client.sessions._membership import Membership
from stepwire.transports._forks import close_in_children
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

# An idle thread ends, so that a session that is dropped can be collected. Any step starts another.
_IDLE_SECONDS = 1.0
# With a shorter timeout, waiters would do nothing but start threads.
_ATTEMPT_SECONDS_MIN = 0.05

Batch = dict[str, tuple[NDArray[np.uint64], NDArray[np.float32]]]
"""A batch has the keys and gradients of each table that it is for."""


class OutgoingStep(NamedTuple):
    """One entry of the queue: the steps after the previous entry's, up to `last`."""

    last: int
    batches: list[Batch]
    rates: dict[str, float]


class Outbox:
    """Sends up to `merge` entries at a time, and tells `on_failure` if they cannot be applied.

    The thread calls `on_idle` as it ends.
    """

    def __init__(
        self,
        cluster: Cluster,
        membership: Membership,
        merge: int,
        timeout: float,
        on_failure: Callable[[StepwireError], None],
        on_idle: Callable[[], None],
    ) -> None:
        self._cluster, self._membership, self._merge = cluster, membership, merge
        self._timeout, self._on_failure = max(timeout, _ATTEMPT_SECONDS_MIN), on_failure
        self._on_idle, self._merger = on_idle, Merger()
        self._changed = Condition()
        self._queue: deque[OutgoingStep] = deque()
        self._thread: threading.Thread | None = None
        self._taken = self.applied = membership.first_step  # Both count steps.
        self._call: Call | None = None  # The call has the steps that are taken and not applied.
        self._late: StepwireError | None = None  # The thread gave up that call's wait with this.
        self._stopped = False
        close_in_children(self)

    def abandon(self) -> None:
        """A forked child has no sender, which may have held the lock at the fork."""
        self._changed, self._thread, self._stopped = Condition(), None, True

    @property
    def next_step(self) -> int:
        with self._changed:
            return self._queue[-1].last + 1 if self._queue else self._taken

    def put(self, outgoing: OutgoingStep) -> None:
        with self._changed:
            self._queue.append(outgoing)
            self._ensure_sender()
            self._changed.notify_all()

    def wait_until_applied(self, steps: int, deadline: float) -> bool:
        return self._wait(lambda: self.applied >= steps, deadline)

    def wait_for_room(self, deadline: float) -> bool:
        # The queue holds enough for the next send to be full while the caller keeps working.
        return self._wait(lambda: len(self._queue) < 2 * self._merge, deadline)

    def take_lateness(self) -> StepwireError | None:
        """Returns the timeout that the thread met while nobody waited, and has it try again."""
        if self._late is None:
            return None
        with self._changed:
            late = self._late
            self._ensure_sender()
            return late

    def overdue(self, timeout: float) -> StepwireError:
        """The error for a wait that has just run out."""
        deadline, what = Deadline(monotonic(), timeout), f"step {self.applied}"
        return self._membership.awaited.overdue(self._call, what, deadline, lambda _: [], "")

    def stop(self) -> None:
        """Sends no more. Waiters return."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
            call = self._call
        if call is not None:
            self._cluster.driver.cancel(call)

    def join(self, seconds: float) -> None:
        with self._changed:
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(seconds)

    def _wait(self, reached: Callable[[], bool], deadline: float) -> bool:
        with self._changed:
            while not reached() and not self._stopped:
                self._ensure_sender()
                if not (left := next_slice(deadline)):
                    break
                self._changed.wait(left)
            return reached()

    def _ensure_sender(self) -> None:
        self._late = None
        if self._thread is None and not self._stopped and (self._queue or self._call):
            self._thread = threading.Thread(target=self._run, name="stepwire-sender", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:
                self._thread = None
                raise

    def _run(self) -> None:
        try:
            while (self._call is not None or self._prepare()) and self._deliver():
                pass
        except StepwireError as failure:
            # Batches that were each accepted can add up to more than bfloat16 holds.
            failure.message = failure.message.removesuffix(STILL_OPEN)
            self._on_failure(failure)
        except Exception as fault:
            code = Code.OUT_OF_MEMORY if isinstance(fault, MemoryError) else Code.INTERNAL
            self._on_failure(error(code, f"step {self.applied} could not be sent: {fault!r}"))
        self._on_idle()

    def _prepare(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopped, _IDLE_SECONDS)
            if self._stopped or not self._queue:
                self._thread = None
                return False
            steps = [self._queue.popleft()]
            while self._queue and self._can_merge(steps):
                steps.append(self._queue.popleft())
            last = steps[-1].last
            self._taken = last + 1
            self._changed.notify_all()
        merged = self._sum([batch for outgoing in steps for batch in outgoing.batches])
        route, rates = self._membership.route, steps[0].rates
        call = route.submit(merged, None, True, last, rates, earlier_steps=last - self.applied)
        with self._changed:
            self._call = call
            return not self._stopped

    def _sum(self, batches: list[Batch]) -> Batch:
        merged = {name: arrays for batch in batches for name, arrays in batch.items()}
        for name in merged if batches[1:] else ():
            all_keys, all_grads = zip(
                *(each[name] for each in batches if name in each), strict=True
            )
            merged[name] = self._merger.sum(np.concatenate(all_keys), np.concatenate(all_grads))
        return merged

    def _can_merge(self, steps: list[OutgoingStep]) -> bool:
        return (
            len(steps) < self._merge
            and self._queue[0].rates == steps[0].rates
            and steps[-1].last + 1 not in self._membership.shard_steps
        )

    def _deliver(self) -> bool:
        call, late = self._call, None
        assert call is not None
        if not self._cluster.wait(call, monotonic() + self._timeout):
            late = self.overdue(self._timeout)
            self._cluster.driver.wait(call, 0)  # The answer may have come meanwhile.
        if call.refused_by >= 0:
            raise self._membership.refusal(call)
        with self._changed:
            if delivered := call.done and not call.unanswered():
                self.applied, self._call = self._taken, None
            else:
                self._late, self._thread = late, None
            self._changed.notify_all()
        return delivered
