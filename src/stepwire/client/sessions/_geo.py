"""Geo: a rank trains its own copies of the rows, and now and then sends what it has changed."""

from time import monotonic
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client.sessions._copies import Copies, Keys
from stepwire.client.sessions._local import LocalSteps, distinct
from stepwire.client.sessions._membership import Joining
from stepwire.client.sessions._modes import Geo
from stepwire.client.sessions._outbox import Batch, OutgoingStep
from stepwire.client.sessions._queued import QueuedSession, QueuedStep
from stepwire.client.sessions._session import PendingPull, PendingStep
from stepwire.wire._codes import Code
from stepwire.wire._errors import SessionFailed, StepwireError, error


class _LocalPull(PendingPull):
    __slots__ = ("_rows",)

    def __init__(self, rows: NDArray[np.float32]) -> None:
        self._rows, self._is_cancelled = rows, False

    def wait(self, timeout: float | None = None) -> NDArray[np.float32]:
        self._check_not_cancelled()
        return self._rows

    def cancel(self) -> None:
        self._is_cancelled = True


class GeoSession(QueuedSession):
    def __init__(self, joining: Joining, mode: Geo) -> None:
        self._copies = {table.name: Copies(table.settings) for table in joining.tables}
        self._trained, earlier = LocalSteps(), [table.settings for table in joining.tables]
        super().__init__(joining)
        # Settings that Geo cannot use are refused before the open, which may then find others.
        for table, settings in zip(joining.tables, earlier, strict=True):
            if table.settings is not settings:
                self._copies[table.name] = Copies(table.settings)
        self._mode, self._world = mode, joining.terms.world
        # The copies expire when more steps are sent.
        self._fresh_since = self._membership.first_step

    @property
    def step(self) -> int:
        return self._membership.first_step + self._trained.count

    def pull(self, keys: ArrayLike, out: Any = None) -> NDArray[np.float32]:
        self._check()
        flat, result = self._route.checked_pull(keys, out, self._by_name)
        deadline = monotonic() + self._timeout
        with self._in_turn(deadline):
            self._make_fresh(flat, deadline)
            for name, (flat_keys, rows) in flat.items():
                self._copies[name].read(flat_keys, rows)
        return cast("NDArray[np.float32]", result)

    def _prefetch(self, keys: ArrayLike, out: Any) -> PendingPull:
        return _LocalPull(self.pull(keys, out))

    def submit(self, keys: ArrayLike, grads: ArrayLike, lr: float | None = None) -> PendingStep:
        rates = self._rates(lr)
        self._check()
        batch = self._route.copied_batches(keys, grads, self._by_name)
        deadline = monotonic() + self._timeout
        with self._in_turn(deadline):
            step = self.step
            try:
                self._make_fresh(batch, deadline)
            except StepwireError as failure:
                failure.message += f". The batch for step {step} has not been taken"
                raise
            self._note_unfinished()
            try:
                self._trained.train(
                    [(name, self._copies[name].rows, *batch[name], rates[name]) for name in batch]
                )
            except OverflowError as overflow:
                # The next call raises the failure, as it would a server's refusal.
                name, cause = overflow.args
                self._sender_failed(self._overflow(name, f"step {step} was not applied: {cause}"))
            self._send_if_due()
        return QueuedStep(self, step)

    def _make_fresh(self, wanted: Batch, deadline: float) -> None:
        self._raise_if_ended()
        self._send_if_due()  # Ctrl-C may have come first.
        self._catch_up(deadline)
        stale = {name: self._copies[name].stale(keys) for name, (keys, _) in wanted.items()}
        if full := [name for name in stale if self._is_full(name, stale[name], wanted[name][0])]:
            self._send()
            self._catch_up(deadline)
            for name in full:
                self._copies[name].clear()
            stale = {name: self._copies[name].stale(keys) for name, (keys, _) in wanted.items()}
        for name, keys in stale.items():
            if len(sent_keys := self._copies[name].sent_keys):
                stale[name] = distinct(np.concatenate([keys, sent_keys]))
        if stale := {name: keys for name, keys in stale.items() if len(keys)}:
            pull = self._route.pull(stale, None, by_name=True, step=self.step)
            rows: Any = self._received(pull, deadline).rows
            for name, keys in stale.items():
                self._copies[name].refresh(keys, rows[name])

    def _is_full(self, name: str, stale: Keys, keys: Keys) -> bool:
        """Whether the table's copies must go, to make room for these keys."""
        limit = self._mode.max_rows
        if not len(stale) or self._copies[name].size_with(stale) <= limit:
            return False
        if (count := len(distinct(keys))) > limit:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"this batch has {count:,} distinct keys, and Geo keeps copies of at most "
                f"{limit:,} rows of table {name!r}; raise its max_rows",
            )
        return True

    def _catch_up(self, deadline: float) -> None:
        """A copy fetched before this rank's last changes were applied would lack them."""
        if (sent := self._outbox.next_step) != self._fresh_since:
            self._drain(deadline)
            for copies in self._copies.values():
                copies.expire()
            self._fresh_since = sent

    def _send_if_due(self) -> None:
        unsent = self.step - self._outbox.next_step
        if unsent >= self._mode.every or self.step in self._membership.shard_steps:
            self._send()

    def _send(self) -> None:
        if self.step <= self._outbox.next_step or self._end is not None:
            return
        trained = {n: each for n, each in self._copies.items() if each.rows.steps > each.sent_steps}
        batch = {name: copies.changes(self._world) for name, copies in trained.items()}
        for name, (keys, changes) in batch.items():
            if not np.isfinite(changes).all():
                failure = self._overflow(
                    name,
                    f"copy of key {keys[np.isfinite(changes).all(axis=1).argmin()]} has moved by "
                    "more than float32 can hold, so its changes were not sent; clip the gradients, "
                    "or lower lr",
                )
                self._fail(failure)
                raise SessionFailed(failure.code, failure.message)
        self._outbox.put(OutgoingStep(self.step - 1, [batch], dict.fromkeys(batch, 0.0)))
        for name, copies in trained.items():
            copies.sent_keys, copies.sent_steps = batch[name][0], copies.rows.steps

    def _overflow(self, name: str, how: str) -> StepwireError:
        return error(Code.NOT_FINITE, f"table {name!r}: rank {self._rank}'s {how}")

    def _await_step(self, pending: QueuedStep, deadline: float, timeout: float) -> None:
        if pending.step >= self._outbox.applied and not self._cluster.driver.forked:
            with self._in_turn(deadline, timeout):
                if pending.step >= self._outbox.next_step:
                    self._send()
        super()._await_step(pending, deadline, timeout)
