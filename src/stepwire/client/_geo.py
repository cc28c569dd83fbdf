"""Geo: a rank trains its own copies of the rows, and now and then sends what it has changed."""

from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client._copies import Copies, Keys
from stepwire.client._modes import Geo
from stepwire.client._outbox import Parcel
from stepwire.client._queued import QueuedSession, QueuedStep
from stepwire.client._session import Joining, PendingPull, PendingStep
from stepwire.wire._codes import Code
from stepwire.wire._errors import SessionFailed, StepwireError, error


class _LocalPull(PendingPull):
    __slots__ = ("_rows",)

    def __init__(self, rows: NDArray[np.float32]) -> None:
        self._rows = rows

    def wait(self, timeout: float | None = None) -> NDArray[np.float32]:
        return self._rows


class GeoSession(QueuedSession):
    def __init__(self, joining: Joining, mode: Geo) -> None:
        self._copies = Copies(joining.table.settings)
        super().__init__(joining)
        self._mode, self._world = mode, joining.terms.world
        self._fresh_since = self._seat.first_step  # The copies expire when more steps are sent.
        self._sent_keys: Keys = np.empty(0, np.uint64)  # Fetched again along with the next need.

    @property
    def step(self) -> int:
        return self._seat.first_step + self._copies.rows.steps

    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
        self._check()
        flat_keys, rows = self._route.checked_pull(keys, out)
        with self._turn:
            self._make_fresh(flat_keys)
            self._copies.rows.read(flat_keys, rows.reshape(-1, rows.shape[-1]))
        return rows

    def prefetch(self, keys: ArrayLike, out: Any = None) -> PendingPull:
        return _LocalPull(self.pull(keys, out))

    def commit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> int:
        return self.submit(keys, grads, lr).step

    def submit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> PendingStep:
        rate = self._rate(lr)
        self._check()
        flat_keys, flat_grads = self._copy(keys, grads)
        with self._turn:
            step = self.step
            try:
                self._make_fresh(flat_keys)
            except StepwireError as failure:
                failure.message += f". The batch for step {step} has not been taken"
                raise
            self._copies.rows.train(flat_keys, flat_grads, rate)
            self._send_if_due()
        return QueuedStep(self, step)

    def _make_fresh(self, keys: Keys) -> None:
        if self._end is not None:
            raise self._ended()
        deadline, limit = monotonic() + self._timeout, self._mode.max_rows
        self._send_if_due()  # Ctrl-C may have come first.
        self._catch_up(deadline)
        stale = self._copies.stale(keys)
        if len(stale) and self._copies.size_with(stale) > limit:
            if len(stale := np.unique(keys)) > limit:
                raise error(
                    Code.LIMIT_EXCEEDED,
                    f"this batch has {len(stale):,} distinct keys, and Geo keeps copies of at most "
                    f"{limit:,} rows; raise its max_rows",
                )
            self._send()
            self._catch_up(deadline)
            self._sent_keys = stale[:0]
            self._copies.clear()
        if len(self._sent_keys):
            stale = np.union1d(stale, self._sent_keys)
        if len(stale):
            rows = self._fetch(stale, None, deadline)
            self._sent_keys = stale[:0]
            self._copies.refresh(stale, rows)

    def _catch_up(self, deadline: float) -> None:
        """A copy fetched before this rank's last changes were applied would lack them."""
        if (sent := self._outbox.next_step) != self._fresh_since:
            self._drain(deadline)
            self._copies.expire()
            self._fresh_since = sent

    def _send_if_due(self) -> None:
        unsent = self.step - self._outbox.next_step
        if unsent >= self._mode.every or self.step in self._seat.shard_steps:
            self._send()

    def _send(self) -> None:
        if self.step > self._outbox.next_step and self._end is None:
            self._sent_keys, changes = self._copies.changes(self._world)
            if not np.isfinite(changes).all():
                key = self._sent_keys[np.isfinite(changes).all(axis=1).argmin()]
                message = (
                    f"table {self._table.name!r}: rank {self._rank}'s copy of key {key} has grown "
                    "past float32, so its changes were not sent; clip the gradients, or lower lr"
                )
                self._fail(error(Code.NOT_FINITE, message))
                raise SessionFailed("not_finite", message)
            self._outbox.put(Parcel(self.step - 1, [(self._sent_keys, changes)], 0.0))

    def _await_step(self, pending: QueuedStep, deadline: float, timeout: float) -> None:
        if pending.step >= self._outbox.applied and not self._cluster.driver.forked:
            with self._turn:
                if pending.step >= self._outbox.next_step:
                    self._send()
        super()._await_step(pending, deadline, timeout)

    def _receive_all(self, deadline: float) -> None:
        self._send()
        super()._receive_all(deadline)
