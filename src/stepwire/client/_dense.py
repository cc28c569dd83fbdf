"""Dense parameters: an array cut into the rows of a table, and pulled and committed whole."""

import math
import time
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client import _contents
from stepwire.client._dense_layout import DenseLayout
from stepwire.client._table import BaseTable
from stepwire.client.checkpoints._altering import find_table
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.client.sessions._modes import Mode
from stepwire.client.sessions._session import PendingStep, Session
from stepwire.client.sessions._wrapper import SessionWrapper
from stepwire.store import _settings
from stepwire.store._settings import Optimizer, TableSettings
from stepwire.wire._arrays import as_floats
from stepwire.wire._codec import DIM_MAX
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

# A row is so long that keys cost nothing, yet short enough to spread a small layer over shards.
_PIECE_FLOATS = 1024
# The results of these optimizers depend on which weights share a row.
_BY_ROW = (_settings.RowwiseAdagrad, _settings.GroupAdagrad, _settings.GroupAdam)
_UPLOAD_POLL_SECONDS = 0.05


class DenseSession(SessionWrapper):
    """As `Session`, with the whole array in place of keys and rows."""

    def __init__(self, session: Session, layout: DenseLayout) -> None:
        super().__init__(session)
        self._layout = layout

    def pull(self) -> NDArray[np.float32]:
        return self._layout.join(self._session.pull(self._layout.keys))

    def commit(self, grad: ArrayLike, lr: float | None = None) -> int:
        return self._session.commit(self._layout.keys, self._layout.cut("grad", grad), lr)

    def submit(self, grad: ArrayLike, lr: float | None = None) -> PendingStep:
        return self._session.submit(self._layout.keys, self._layout.cut("grad", grad), lr)


class BaseDense:
    """All of `Dense` but its client, which is built on this module."""

    def __init__(self, remote: RemoteTable, layout: DenseLayout) -> None:
        self._table, self._layout = BaseTable(remote), layout

    @property
    def name(self) -> str:
        return self._table.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def optimizer(self) -> Optimizer:
        return self._table.optimizer

    @property
    def step(self) -> int:
        return self._table.step

    @property
    def version(self) -> str:
        return self._table.version

    def alter(self, *, optimizer: Optimizer) -> None:
        """As `Table.alter`."""
        if _row_length(self.shape, optimizer) != self._table.dim:
            raise ValueError(
                f"{type(optimizer).__name__} cuts {self.name!r} into other rows than "
                f"{type(self.optimizer).__name__} has; pull it, drop it, and create it again"
            )
        self._table.alter(optimizer=optimizer)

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
    ) -> DenseSession:
        """As `Table.session`."""
        session = self._table.session(
            rank,
            world,
            reduce,
            mode=mode,
            job=job,
            step=step,
            timeout=timeout,
            rank_timeout=rank_timeout,
        )
        return DenseSession(session, self._layout)

    def pull(self) -> NDArray[np.float32]:
        return self._layout.join(self._table.pull(self._layout.keys))

    def assign(self, values: ArrayLike) -> None:
        self._table.assign(self._layout.keys, self._layout.cut("values", values))

    def digest(self) -> str:
        return self._table.digest()

    def abort(self, *, keep_counts: bool = False) -> None:
        self._table.abort(keep_counts=keep_counts)

    def __repr__(self) -> str:
        return f"<Dense {self.name!r}: shape {self.shape}>"


def _row_length(shape: tuple[int, ...], optimizer: Optimizer | None) -> int:
    if not isinstance(optimizer, _BY_ROW):
        return min(math.prod(shape), _PIECE_FLOATS)
    length = math.prod(shape[1:] or shape)
    if length > DIM_MAX:
        raise ValueError(
            f"{type(optimizer).__name__} works on rows of up to {DIM_MAX:,} values, but shape "
            f"{shape} has rows of {length:,}; reshape it, or choose another optimizer"
        )
    return length


def dense_settings(shape: tuple[int, ...], optimizer: Optimizer | None) -> TableSettings:
    return TableSettings(
        _row_length(shape, optimizer),
        _settings.DEFAULT_OPTIMIZER if optimizer is None else optimizer,
        _settings.Zeros(),
        partition="mod",
        shape=shape,
    )


def create_dense(
    cluster: Cluster, name: str, initial: ArrayLike, optimizer: Optimizer | None
) -> tuple[RemoteTable, DenseLayout]:
    array = as_floats(initial)
    if not array.size:
        raise ValueError(f"a dense parameter needs some values, but its shape is {array.shape}")
    if not np.isfinite(array).all():
        raise error(Code.NOT_FINITE, f"the initial values of {name!r} are not all finite")
    settings = dense_settings(array.shape, optimizer)
    layout = DenseLayout(array.shape, settings.dim)
    deadline = cluster.deadline()
    remote = find_table(cluster, name, settings, deadline)
    if _contents.count_rows(remote, deadline) < layout.pieces:
        # No row is replaced, because a rank that starts late must not undo the others' steps.
        _contents.assign(remote, layout.keys, layout.cut("initial", array), False, deadline)
    return remote, layout


def attach_dense(cluster: Cluster, name: str) -> tuple[RemoteTable, DenseLayout]:
    deadline = cluster.deadline()
    remote = find_table(cluster, name, None, deadline)
    if remote.settings.shape is None:
        raise error(Code.CONFIG_MISMATCH, f"{name!r} is not dense; use client.table({name!r})")
    layout = DenseLayout(remote.settings.shape, remote.settings.dim)
    while (rows := _contents.count_rows(remote, deadline.with_overtime())) < layout.pieces:
        if deadline.has_passed:
            raise error(
                Code.TIMEOUT,
                f"after {cluster.timeout:g} s, {name!r} has {rows:,} of its {layout.pieces:,} "
                "pieces, so its creator has stopped half-way; give the initial array to finish it",
            )
        time.sleep(_UPLOAD_POLL_SECONDS)
    return remote, layout
