"""A table, as its users see it."""

from collections.abc import Iterator
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client import _contents
from stepwire.client.checkpoints import _altering, _common_snapshot
from stepwire.client.repairs import _common_clock
from stepwire.client.repairs._repair import Repair
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.client.rpc._route import Route
from stepwire.client.sessions._modes import Mode
from stepwire.client.sessions._opening import open_session
from stepwire.client.sessions._session import Session
from stepwire.store._settings import Admission, Initializer, Optimizer
from stepwire.wire import _checks
from stepwire.wire._codes import Op
from stepwire.wire._errors import StepwireError
from stepwire.wire._messages import Abort

_UNCHANGED: Any = ...


def wants_initial_rows(missing: str) -> bool:
    if missing not in ("zeros", "initial"):
        raise ValueError(f"missing must be 'initial' or 'zeros', not {missing!r}")
    return missing == "initial"


class BaseTable:
    """All of `Table` but its client, which is built on this module."""

    def __init__(self, remote: RemoteTable) -> None:
        self._remote, self._cluster, self._route = remote, remote.cluster, Route([remote])

    @property
    def name(self) -> str:
        return self._remote.name

    @property
    def dim(self) -> int:
        return self._remote.settings.dim

    @property
    def optimizer(self) -> Optimizer:
        return self._remote.settings.optimizer

    @property
    def initializer(self) -> Initializer:
        return self._remote.settings.initializer

    @property
    def step(self) -> int:
        """How many steps every shard has committed."""
        return min(status.clock for status in self._remote.status())

    @property
    def version(self) -> str:
        """An opaque string that every change replaces. A load takes on its checkpoint's."""
        try:
            return _common_clock.version(self._remote, self._cluster.deadline())
        except StepwireError as failure:
            if failure.code not in ("half_loaded", "half_altered"):
                raise
        _altering.refresh(self._remote, self._cluster.deadline())  # The swap may be under way.
        return _common_clock.version(self._remote, self._cluster.deadline())

    def __eq__(self, other: object) -> bool:
        """Whether both came from one client, under one name."""
        if not isinstance(other, BaseTable):
            return NotImplemented
        return self._cluster is other._cluster and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __len__(self) -> int:
        return _contents.count_rows(self._remote)

    def __bool__(self) -> bool:
        return True  # `if table:` must not ask the servers, or be false for a new table.

    def session(
        self,
        rank: int = 0,
        world: int = 1,
        reduce: Literal["mean", "sum"] = "mean",
        *,
        mode: Mode | None = None,
        job: str | None = None,
        step: int | None = None,
        timeout: float | None = None,
        rank_timeout: float | None = None,
        wire: Literal["float32", "bfloat16"] = "float32",
    ) -> Session:
        """Joins the training job on this table as `rank` of `world`, or starts it.

        Only ranks that give the same `job`, by default `STEPWIRE_JOB`, share a session. `step` says
        where this rank is; by default it starts where the table is. `timeout` bounds each wait; by
        default the client's.
        `mode` says how the ranks wait for each other; by default `Sync()`. With `rank_timeout`, the
        session fails once a rank's connection has been gone for so many seconds. With
        `wire="bfloat16"`, pulled rows and each rank's sums travel in 16 bits.
        """
        return open_session(
            self._remote,
            rank,
            world,
            reduce,
            mode=mode,
            job=job,
            step=step,
            timeout=timeout,
            rank_timeout=rank_timeout,
            wire=wire,
        )

    def pull(
        self, keys: ArrayLike, out: Any = None, missing: Literal["initial", "zeros"] = "initial"
    ) -> NDArray[np.float32]:
        """The rows as they are now, in the shape `keys.shape + (dim,)`. Creates nothing.

        An absent key gives its initial row, as it does in a session, unless `missing="zeros"`.
        """
        while True:
            call = self._route.pull(keys, out, by_name=False, initial=wants_initial_rows(missing))
            try:
                return self._cluster.finish(call, "a pull").rows
            except StepwireError as failure:
                if failure.code != "send_again":  # Otherwise the table has been loaded or altered.
                    raise
            _altering.refresh(self._remote, self._cluster.deadline())
            self._route = Route([self._remote])

    def assign(
        self,
        keys: ArrayLike,
        rows: ArrayLike,
        *,
        replace: bool = True,
        slots: ArrayLike | Literal["keep"] | None = None,
    ) -> None:
        """Sets rows, admitted or not, with fresh slots. Of a repeated key, the last row counts.

        Without `replace`, a key that has a row keeps it. `slots` gives the optimizer's state for
        each row, as a checkpoint has it. With `"keep"`, a row's slots stay as they are.
        """
        _contents.assign(self._remote, keys, rows, bool(replace), slots=slots)

    def delete(self, keys: ArrayLike) -> None:
        """Forgets keys, with their slots and admission counts. Absent keys are passed over."""
        _contents.delete(self._remote, keys)

    def alter(
        self,
        *,
        optimizer: Optimizer = _UNCHANGED,
        admission: Admission | None = _UNCHANGED,
        evict_after: int | None = _UNCHANGED,
        initializer: Initializer = _UNCHANGED,
    ) -> None:
        """Changes the settings that are given, between sessions, on all shards or none.

        Rows stay. Slots stay if the optimizer is of the same class, and otherwise start afresh. A
        new `evict_after` counts from now. None ends admission or eviction.
        """
        given = {
            "optimizer": optimizer,
            "admission": admission,
            "evict_after": evict_after,
            "initializer": initializer,
        }
        changes = {name: value for name, value in given.items() if value is not _UNCHANGED}
        if self._remote.settings.shape is not None and changes.keys() - {"optimizer"}:
            raise ValueError(f"{self.name!r} is dense, so only its optimizer can be altered")
        _altering.alter(self._remote, changes)

    def batches(
        self, size: int | None = None
    ) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float32]]]:
        """Every key and row once, in no set order, up to `size` at a time (by default 8 MiB).

        The rows are those of one step, however training goes on meanwhile.
        """
        size = (8 << 20) // (4 * self.dim) if size is None else _checks.integer("size", size, 1)
        return _common_snapshot.batches(self._remote, size)

    def digest(self) -> str:
        """A hash of every key, row, slot and admission count, whatever their order or sharding."""
        return _common_snapshot.digest(self._remote)

    def abort(self, *, keep_counts: bool = False) -> None:
        """Ends the table's session, whoever opened it. Steps that every shard has stay.

        Outside `Sync`, the next job with no name then starts from 0, unless `keep_counts`.
        """
        # The session is named by id, so that a request sent twice cannot end the next one too.
        deadline = self._cluster.deadline()
        aborts = [
            Abort(status.session, "table.abort() was called", forget=not keep_counts)
            for status in self._remote.status(deadline)
        ]
        call = self._cluster.call(Op.ABORT, aborts, self._remote.ids)
        self._cluster.finish(call, "an abort", deadline)
        if len(aborts) > 1:
            Repair([self._remote]).after_session(deadline)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Table cannot be pickled; pass the URLs and its name, and call "
            "stepwire.connect(urls).table(name) in the other process"
        )

    def __repr__(self) -> str:
        return f"<Table {self.name!r}: dim {self.dim}, {self._remote.settings.optimizer!r}>"
