"""A session on many tables and dense parameters at once."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from stepwire.client._dense import BaseDense
from stepwire.client._dense_layout import DenseLayout, DenseNames, Rows
from stepwire.client._table import BaseTable
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.client.sessions._session import PendingPull, PendingStep, Session
from stepwire.client.sessions._wrapper import SessionWrapper
from stepwire.wire._errors import StepwireError

Rates = float | Mapping[str, float] | None


class PendingRows:
    """A pull of several tables that has been sent."""

    __slots__ = ("_dense", "_out", "_pull")

    def __init__(self, pull: PendingPull, dense: DenseNames, out: Mapping[str, Any] | None) -> None:
        self._pull, self._dense, self._out = pull, dense, out

    def wait(self, timeout: float | None = None) -> Rows:
        """Returns the rows of each table."""
        try:
            pulled: Any = self._pull.wait(timeout)
        except StepwireError as failure:
            if failure.pending is self._pull:
                failure.pending = self
            raise
        return self._dense.rows(pulled, self._out)

    def cancel(self) -> None:
        """Gives the pull up. Its `out` is then the caller's again, with any rows in it."""
        self._pull.cancel()


class ModelSession(SessionWrapper):
    """One rank of a training job on several tables. Get one from `Client.session()`.

    The calls work as those of a `Session` do, with a dict by table name in place of each array.
    """

    _session: Any  # The session's calls take and give mappings.

    def __init__(self, session: Session, dense: dict[str, DenseLayout]) -> None:
        super().__init__(session)
        self._dense = DenseNames(dense)

    def pull(self, keys: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> Rows:
        """The rows of each table, all after the same step. A dense parameter's keys are None."""
        return self._dense.rows(self._session.pull(*self._dense.keys(keys, out)), out)

    def prefetch(
        self, keys: Mapping[str, Any], out: Mapping[str, Any] | None = None, *, ahead: int = 0
    ) -> PendingRows:
        """Sends a pull without waiting for it, as `Session.prefetch` does."""
        try:
            pull = self._session.prefetch(*self._dense.keys(keys, out), ahead=ahead)
        except StepwireError as failure:
            if isinstance(failure.pending, PendingPull):
                failure.pending = PendingRows(failure.pending, self._dense, out)
            raise
        return PendingRows(pull, self._dense, out)

    def commit(self, batches: Mapping[str, Any], lr: Rates = None) -> int:
        """Sends `(keys, grads)` for each table, or a dense parameter's gradient, as one step.

        A table that every rank leaves out is skipped. `lr` is one rate for all, or some by name.
        """
        step: int = self._session.commit(self._dense.batches(batches), None, lr)
        return step

    def submit(self, batches: Mapping[str, Any], lr: Rates = None) -> PendingStep:
        """As `commit`, but returns once the step is sent. The next step waits for this one."""
        pending: PendingStep = self._session.submit(self._dense.batches(batches), None, lr)
        return pending

    def __repr__(self) -> str:
        return repr(self._session).replace("Session", "ModelSession", 1)


def members_of(
    cluster: Cluster, tables: Iterable[BaseTable | BaseDense]
) -> tuple[list[RemoteTable], dict[str, DenseLayout]]:
    """Checks what `Client.session()` was given."""
    if isinstance(tables, str | Mapping) or not isinstance(tables, Iterable):
        raise TypeError(f"tables must be a list of tables and dense parameters, not {tables!r}")
    remotes, dense = [], {}
    for each in tables:
        if not isinstance(each, BaseTable | BaseDense):
            raise TypeError(
                f"a session is on what client.table() and client.dense() return, not {each!r}"
            )
        if isinstance(each, BaseDense):
            dense[each.name] = each._layout
        remotes.append(remote := (each._table if isinstance(each, BaseDense) else each)._remote)
        if remote.cluster is not cluster:
            raise ValueError(f"table {each.name!r} came from another client; get it from this one")
    if not remotes:
        raise ValueError("a session needs at least one table")
    [(name, count)] = Counter(remote.name for remote in remotes).most_common(1)
    if count > 1:
        raise ValueError(f"table {name!r} is given twice; a session has each table once")
    return remotes, dense
