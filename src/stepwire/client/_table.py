"""A table, as its users see it."""

from collections.abc import Iterator
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client import _contents
from stepwire.client._async import AsyncSession
from stepwire.client._call import call_with_bytes
from stepwire.client._geo import GeoSession
from stepwire.client._half_async import HalfAsyncSession
from stepwire.client._modes import Async, Geo, HalfAsync, Mode, Sync
from stepwire.client._remote import RemoteTable
from stepwire.client._session import Joining, Session
from stepwire.client._sync import SyncSession
from stepwire.store._settings import Optimizer
from stepwire.wire import _checks
from stepwire.wire._codec import WORLD_MAX
from stepwire.wire._codes import Op
from stepwire.wire._messages import Abort, Digest, Terms

_PULLS = {"zeros": int(Op.PULL), "initial": int(Op.PULL_INITIAL)}
_MODE_NAMES = {Sync: "sync", Async: "async", HalfAsync: "half_async", Geo: "geo"}


class Table:
    """Maps 64-bit keys to rows of `dim` floats. Get one from `Client.table()`."""

    def __init__(self, remote: RemoteTable) -> None:
        self._remote, self._cluster, self._route = remote, remote.cluster, remote.route()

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
    def step(self) -> int:
        """How many steps every shard has committed."""
        return min(status.clock for status in self._remote.status())

    def __eq__(self, other: object) -> bool:
        """Whether both came from one client, under one name."""
        if not isinstance(other, Table):
            return NotImplemented
        return self._cluster is other._cluster and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __len__(self) -> int:
        return sum(status.rows or 0 for status in _contents.status(self._remote))

    def __bool__(self) -> bool:
        return True  # Or `if table:` would ask the servers, and be false for a new table.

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
    ) -> Session:
        """Joins the training job on this table as `rank` of `world`, or starts it.

        Only ranks that give the same `job` share a session. `step` says where this rank is; by
        default it starts where the table is. `timeout` bounds each wait; by default the client's.
        `mode` says how the ranks wait for each other; by default `Sync()`.
        """
        world = _checks.integer("world", world, 1, WORLD_MAX)
        if reduce not in ("mean", "sum"):
            raise ValueError(f"reduce must be 'mean' or 'sum', not {reduce!r}")
        mode = Sync() if mode is None else mode
        if type(mode) not in _MODE_NAMES:
            raise TypeError(
                "mode must be one of stepwire's Sync(), Async(...), HalfAsync(...) and Geo(...), "
                f"not {mode!r}"
            )
        job = None if job is None else _checks.label("job", job)
        staleness = mode.staleness if isinstance(mode, Async) else None
        joining = Joining(
            self._remote,
            Terms(world, reduce, _MODE_NAMES[type(mode)], job, staleness),
            _checks.integer("rank", rank, 0, world - 1),
            None if step is None else _checks.integer("step", step, 0),
            self._cluster.timeout if timeout is None else _checks.seconds(timeout),
        )
        match mode:
            case Sync():
                return SyncSession(joining)
            case Async():
                return AsyncSession(joining, mode)
            case HalfAsync():
                return HalfAsyncSession(joining, mode)
            case Geo():
                return GeoSession(joining, mode)

    def pull(
        self, keys: ArrayLike, out: Any = None, missing: Literal["zeros", "initial"] = "zeros"
    ) -> NDArray[np.float32]:
        """The rows as they are now, in the shape `keys.shape + (dim,)`. Creates nothing."""
        if missing not in _PULLS:
            raise ValueError(f"missing must be 'zeros' or 'initial', not {missing!r}")
        return self._cluster.finish(self._route.pull(keys, out, _PULLS[missing]), "a pull").rows

    def assign(self, keys: ArrayLike, rows: ArrayLike) -> None:
        """Sets rows, admitted or not, with fresh slots. Of a repeated key, the last row counts."""
        _contents.assign(self._remote, keys, rows)

    def delete(self, keys: ArrayLike) -> None:
        """Forgets keys, with their slots and admission counts. Absent keys are passed over."""
        _contents.delete(self._remote, keys)

    def batches(
        self, size: int | None = None
    ) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float32]]]:
        """Every key and row once, in no set order, up to `size` at a time (by default 16 MiB).

        Raises `table_changed` if the table changes meanwhile.
        """
        size = (16 << 20) // (4 * self.dim) if size is None else _checks.integer("size", size, 1)
        return _contents.batches(self._remote, self.pull, size)

    def digest(self) -> str:
        """A hash of every key, row, slot and admission count, whatever their order or sharding."""
        call = call_with_bytes(Op.DIGEST, [b""] * len(self._remote.ids), self._remote.ids)
        shares = self._cluster.replies(self._cluster.finish(call, "for a digest"), Digest)
        high, low = sum(share.high for share in shares), sum(share.low for share in shares)
        return f"{high % 2**64:016x}{low % 2**64:016x}"

    def abort(self) -> None:
        """Ends the table's session, whoever opened it. Committed steps stay."""
        # By id, so that a request sent twice cannot end the next session too.
        aborts = [
            Abort(status.session, "table.abort() was called") if status.session else None
            for status in self._remote.status()
        ]
        self._cluster.finish(self._cluster.call(Op.ABORT, aborts, self._remote.ids), "an abort")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Table cannot be pickled; pass the URLs and its name, and call "
            "stepwire.connect(urls).table(name) in the other process"
        )

    def __repr__(self) -> str:
        return f"<Table {self.name!r}: dim {self.dim}, {self._remote.settings.optimizer!r}>"
