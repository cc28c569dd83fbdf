"""Many tables and dense parameters at once: a session on them all, and pulls with no session."""

from collections import Counter
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stepwire.client._dense import Dense, DenseLayout, attach_dense
from stepwire.client._table import Table
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.client.rpc._route import Route, name_table
from stepwire.client.sessions._session import PendingPull, PendingStep, Session
from stepwire.wire import _checks
from stepwire.wire._errors import StepwireError

Rows = dict[str, NDArray[np.float32]]
Rates = float | Mapping[str, float] | None


class _DenseNames:
    """Puts the keys and rows of dense parameters in place of their whole arrays, and back."""

    def __init__(self, layouts: dict[str, DenseLayout]) -> None:
        self._layouts = layouts

    def keys(self, given: Any, out: Any) -> tuple[Any, Any]:
        """What to pull, and the `out` for that."""
        if not (dense := self._among(given)):
            return given, out
        for name, layout in dense.items():
            if given[name] is not None:
                raise ValueError(f"{name!r} is dense, and is pulled whole; give None for its keys")
            target = out.get(name) if isinstance(out, Mapping) else None
            if target is not None and not _can_hold(target, layout.shape):
                raise ValueError(
                    f"out[{name!r}] must be a writable float32 array of shape {layout.shape}"
                )
        if isinstance(out, Mapping):
            out = {name: array for name, array in out.items() if name not in dense}
        return {**given, **{name: layout.keys for name, layout in dense.items()}}, out

    def rows(self, pulled: Rows, out: Mapping[str, Any] | None) -> Rows:
        if not (dense := self._among(pulled)):
            return pulled
        whole = {name: layout.join(pulled[name]) for name, layout in dense.items()}
        for name in whole:
            if out and (target := out.get(name)) is not None:
                np.copyto(target := np.asarray(target), whole[name])
                whole[name] = target
        return pulled | whole

    def batches(self, given: Any) -> Any:
        cut = {}
        for name, layout in self._among(given).items():
            try:
                if _is_a_pair(given[name], layout.shape):
                    raise TypeError("it is dense, so give its gradient alone, with no keys")
                cut[name] = layout.keys, layout.cut("grad", given[name])
            except (TypeError, ValueError) as fault:
                name_table(fault, name)
                raise
        return {**given, **cut} if cut else given

    def _among(self, given: Any) -> dict[str, DenseLayout]:
        if not self._layouts or not isinstance(given, Mapping):
            return {}
        return {name: self._layouts[name] for name in given if name in self._layouts}


def _is_a_pair(given: Any, shape: tuple[int, ...]) -> bool:
    """Whether it looks like keys and gradients, and not like an array typed as a tuple."""
    return isinstance(given, tuple) and len(given) == 2 and np.shape(given[1]) != shape[1:]


def _can_hold(target: Any, shape: tuple[int, ...]) -> bool:
    array = np.asarray(target) if hasattr(target, "__array__") else np.empty(0, bool)
    return array.dtype == np.float32 and array.shape == shape and array.flags.writeable


class PendingRows:
    """A pull of several tables that has been sent."""

    __slots__ = ("_dense", "_out", "_pull")

    def __init__(
        self, pull: PendingPull, dense: _DenseNames, out: Mapping[str, Any] | None
    ) -> None:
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


class ModelSession:
    """One rank of a training job on several tables. Get one from `Client.session()`.

    It works as a `Session` does, with a dict by table name in place of each array.
    """

    def __init__(self, session: Session, dense: dict[str, DenseLayout]) -> None:
        self._session: Any = session  # Its calls take and give mappings.
        self._dense = _DenseNames(dense)

    @property
    def step(self) -> int:
        """The next step that this rank will submit."""
        return int(self._session.step)

    @property
    def partial_steps(self) -> range:
        """As `Session.partial_steps`."""
        steps: range = self._session.partial_steps
        return steps

    def pull(self, keys: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> Rows:
        """The rows of each table, all after the same step. A dense parameter's keys are None."""
        return self._dense.rows(self._session.pull(*self._dense.keys(keys, out)), out)

    def prefetch(
        self, keys: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> PendingRows:
        """Sends a pull without waiting for it. `out` is borrowed until `wait()` returns."""
        try:
            pull = self._session.prefetch(*self._dense.keys(keys, out))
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

    def flush(self) -> None:
        """Returns once every step that this rank has submitted is applied on every shard."""
        self._session.flush()

    def finish_thread(self) -> None:
        """Says that this thread has no more batches, so that `HalfAsync` does not wait for it."""
        self._session.finish_thread()

    def close(self) -> None:
        """Waits for the pending steps. From then on the other ranks go on without this one."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        cause: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._session.__exit__(kind, cause, traceback)

    def __repr__(self) -> str:
        return repr(self._session).replace("Session", "ModelSession", 1)


def members_of(
    cluster: Cluster, tables: Iterable[Table | Dense]
) -> tuple[list[RemoteTable], dict[str, DenseLayout]]:
    """Checks what `Client.session()` was given."""
    if isinstance(tables, str | Mapping) or not isinstance(tables, Iterable):
        raise TypeError(f"tables must be a list of tables and dense parameters, not {tables!r}")
    remotes, dense = [], {}
    for each in tables:
        if not isinstance(each, Table | Dense):
            raise TypeError(
                f"a session is on what client.table() and client.dense() return, not {each!r}"
            )
        if isinstance(each, Dense):
            dense[each.name] = each._layout
        remotes.append(remote := (each._table if isinstance(each, Dense) else each)._remote)
        if remote.cluster is not cluster:
            raise ValueError(f"table {each.name!r} came from another client; get it from this one")
    if not remotes:
        raise ValueError("a session needs at least one table")
    [(name, count)] = Counter(remote.name for remote in remotes).most_common(1)
    if count > 1:
        raise ValueError(f"table {name!r} is given twice; a session has each table once")
    return remotes, dense


class Reader:
    """Pulls tables by name, and remembers the way to those that it has read."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.forget()

    def forget(self) -> None:
        self.found: dict[str, RemoteTable] = {}  # These need no round trip to be looked up.
        # It is replaced whole, so that threads need no lock.
        self._known: tuple[dict[str, RemoteTable], Route | None, _DenseNames]
        self._known = {}, None, _DenseNames({})

    def note(self, table: RemoteTable) -> None:
        if self._known[0].get(table.name, table).ids != table.ids:  # It has been made anew.
            self.forget()
        self.found[table.name] = table

    def pull(self, keys: Mapping[str, Any], out: Mapping[str, Any] | None, initial: bool) -> Rows:
        if not isinstance(keys, Mapping):
            raise TypeError(f"keys must be a dict by table name, not {type(keys).__name__}")
        tables, route, dense = self._known
        if not keys.keys() <= tables.keys():
            self._known = tables, route, dense = self._with(tables, keys)
        if route is None:
            return {}
        call = route.pull(*dense.keys(keys, out), by_name=True, initial=initial)
        try:
            pulled: Any = self._cluster.finish(call, "a pull").rows
        except StepwireError as failure:
            if failure.code == "state_lost":  # The name may now be another table's.
                self.forget()
            raise
        return dense.rows(pulled, out)

    def _with(
        self, known: dict[str, RemoteTable], names: Iterable[str]
    ) -> tuple[dict[str, RemoteTable], Route, _DenseNames]:
        cluster, tables, deadline = self._cluster, known.copy(), self._cluster.deadline()
        for name in names:
            if _checks.label("a table's name", name) not in tables:
                tables[name] = self.found.get(name) or RemoteTable.find(
                    cluster, name, None, deadline
                )
                if tables[name].settings.shape is not None:
                    attach_dense(cluster, name)  # Its creator may still be sending its values.
        layouts = {
            name: DenseLayout(table.settings.shape, table.settings.dim)
            for name, table in tables.items()
            if table.settings.shape is not None
        }
        return tables, Route(list(tables.values())), _DenseNames(layouts)
