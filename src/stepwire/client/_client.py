"""A client as its users see it, and the tables and dense parameters that lead back to it."""

import _thread
import contextlib
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, overload

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire._disk._files import PathLike
from stepwire.checkpoint._checkpoint import Paths
from stepwire.client._dense import BaseDense, attach_dense, create_dense
from stepwire.client._dense_layout import DenseLayout
from stepwire.client._known_tables import KnownTables
from stepwire.client._model_session import ModelSession, members_of
from stepwire.client._table import BaseTable, wants_initial_rows
from stepwire.client.checkpoints import _loading, _saving
from stepwire.client.checkpoints._altering import find_table
from stepwire.client.checkpoints._pending import PendingSave
from stepwire.client.rpc import _unfinished
from stepwire.client.rpc._call import call_with_bytes
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._dropping import drop
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.client.sessions._modes import Mode
from stepwire.client.sessions._opening import open_session
from stepwire.store._settings import Admission, Initializer, Optimizer, Partition, TableSettings
from stepwire.wire import _checks
from stepwire.wire._codec import as_bytes, read_answer
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._messages import HandlerCall, encode_with
from stepwire.wire._stats_messages import Stats

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Table(BaseTable):
    """Maps 64-bit keys to rows of `dim` floats. Get one from `Client.table()`."""

    def __init__(self, remote: RemoteTable, client: "Client") -> None:
        super().__init__(remote)
        self._client = client

    @property
    def client(self) -> "Client":
        """The client that the table came from."""
        return self._client


class Dense(BaseDense):
    """A float32 array on the servers, used as a `Table` is. Get one from `Client.dense()`."""

    def __init__(self, remote: RemoteTable, layout: DenseLayout, client: "Client") -> None:
        super().__init__(remote, layout)
        self._client = client

    @property
    def client(self) -> "Client":
        return self._client


class Client:
    """The connections to every shard. Get one from `connect()`. Threads may share it."""

    def __init__(self, cluster: Cluster, owned: contextlib.ExitStack) -> None:
        self._cluster = cluster
        self._known_tables = KnownTables(cluster)
        owned.callback(cluster.buffers.close)
        owned.callback(cluster.dialler.close, cluster.timeout)
        # Tables and sessions hold the cluster, so it lasts for as long as any of them is in use.
        # The collector can run on a local server's own thread, which could not wait for itself.
        closer = threading.Thread(target=owned.close, name="stepwire-closer", daemon=True)
        self._collected = weakref.finalize(cluster, _thread.start_new_thread, closer.start, ())
        self._collected.atexit = False
        self._owned = owned

    def table(
        self,
        name: str,
        dim: int | None = None,
        *,
        optimizer: Optimizer | None = None,
        initializer: Initializer | None = None,
        admission: Admission | None = None,
        evict_after: int | None = None,
        partition: Partition | None = None,
    ) -> Table:
        """With `dim`, creates the table, or attaches to one with equal settings (`lr` aside).

        With a name alone, attaches to the table as it is. The defaults are `SGD(lr=0.01)`,
        `Normal(std=0.01, seed=0)`, a row for every key, no eviction, and `"hash"`.
        """
        _checks.label("the table's name", name)
        options = {
            "optimizer": optimizer,
            "initializer": initializer,
            "admission": admission,
            "evict_after": evict_after,
            "partition": partition,
        }
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        if dim is None and given:
            raise ValueError(f"{min(given)} needs dim as well; to attach, give the name alone")
        settings = None if dim is None else TableSettings(dim, **given)
        found = find_table(self._cluster, name, settings, self._cluster.deadline())
        self._known_tables.note(found)
        return Table(found, self)

    def dense(
        self, name: str, initial: ArrayLike | None = None, *, optimizer: Optimizer | None = None
    ) -> Dense:
        """A parameter that is pulled and committed whole. Without `initial`, attaches to one.

        Every rank may give `initial`: values that the servers already have stay as they are.
        """
        _checks.label("the parameter's name", name)
        if initial is not None:
            return Dense(*create_dense(self._cluster, name, initial, optimizer), self)
        if optimizer is not None:
            raise ValueError("optimizer needs initial as well; to attach, give the name alone")
        return Dense(*attach_dense(self._cluster, name), self)

    def session(
        self,
        tables: Iterable[Table | Dense],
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
    ) -> ModelSession:
        """Joins the training job on these tables, whose steps are then applied to all or to none.

        Every rank gives the same tables, in any order. The rest is as for `Table.session`.
        """
        remotes, dense = members_of(self._cluster, tables)
        session = open_session(
            remotes,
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
        return ModelSession(session, dense)

    def pull(
        self,
        keys: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        missing: Literal["initial", "zeros"] = "initial",
    ) -> dict[str, NDArray[np.float32]]:
        """As `Table.pull`, for several tables by name, in one round trip and with no session.

        A dense parameter's keys are None.
        """
        return self._known_tables.pull(keys, out, wants_initial_rows(missing))

    def empty(self, shape: int | Sequence[int]) -> NDArray[np.float32]:
        """A float32 array, for `out=` or gradients, that the transport need not copy.

        With one shard, a server on `shm://` writes and reads it where it lies, and so does the card
        on `rdma://`. Otherwise it is a plain array. The array stays valid while it is referenced.
        """
        return self._cluster.buffers.empty(shape)

    def drop(self, name: str) -> bool:
        """Removes a table or a dense parameter, and frees its memory. False if there is none.

        The table must have no session, unless it can no longer be used. Whoever still has a handle
        to it gets `state_lost`.
        """
        _checks.label("the table's name", name)
        self._known_tables.forget()
        return drop(self._cluster, name)

    def stats(self) -> list[dict[str, Any]]:
        """Each shard's tables, memory, sessions and step latency; see docs/guides/operating.md."""
        cluster = self._cluster
        call = cluster.finish(call_with_bytes(Op.STATS, [b""] * len(cluster.urls)), "for its stats")
        return [
            {"url": url, **msgspec.to_builtins(stats)}
            for url, stats in zip(cluster.urls, cluster.replies(call, Stats), strict=True)
        ]

    @overload
    def save(
        self,
        path: PathLike,
        base: Paths | None = None,
        *,
        tables: Iterable[str] | None = None,
        wait: Literal[True] = True,
    ) -> None: ...
    @overload
    def save(
        self,
        path: PathLike,
        base: Paths | None = None,
        *,
        tables: Iterable[str] | None = None,
        wait: Literal[False],
    ) -> PendingSave: ...
    def save(
        self,
        path: PathLike,
        base: Paths | None = None,
        *,
        tables: Iterable[str] | None = None,
        wait: bool = True,
    ) -> PendingSave | None:
        """Writes every table, or those named, to a directory, in place of any checkpoint there.

        The tables of a `Sync` session are saved at one step, and training goes on meanwhile. With
        `base`, an earlier checkpoint, it writes only what differs from that. Without `wait`, it
        returns as soon as the step is fixed.
        """
        return _saving.save(self._cluster, path, base, tables, bool(wait))

    def load(self, path: Paths, *, discard_old: bool = False) -> None:
        """Replaces the tables that a checkpoint has, or creates them, on any number of shards.

        A list gives the servers' shares of a `checkpoint()`, or a base and its deltas in order.
        No rank may have a session on those tables. Nothing changes until all is checked, unless
        `discard_old` drops them first, so that the load needs no room beside them.
        """
        try:
            _loading.load(self._cluster, path, bool(discard_old))
        finally:
            self._known_tables.forget()

    @overload
    def checkpoint(self, name: str, *, wait: Literal[True] = True) -> None: ...
    @overload
    def checkpoint(self, name: str, *, wait: Literal[False]) -> PendingSave: ...
    def checkpoint(self, name: str, *, wait: bool = True) -> PendingSave | None:
        """As `save`, but each server writes its own share, to `data_dir/checkpoints/name`."""
        return _saving.checkpoint(self._cluster, name, bool(wait))

    def restore(self, name: str, *, discard_old: bool = False) -> None:
        """As `load`, but each server reads the share that `checkpoint(name)` had it write."""
        try:
            _loading.restore(self._cluster, name, bool(discard_old))
        finally:
            self._known_tables.forget()

    def call(self, name: str, body: "Buffer" = b"", shard: int = 0) -> bytes:
        """Runs one of a server's `handlers` on `body`, at most once, and returns its result."""
        cluster = self._cluster
        shard = _checks.integer("shard", shard, 0, len(cluster.urls) - 1)
        bodies: list[bytes | None] = [None] * len(cluster.urls)
        message = HandlerCall(_checks.label("the handler's name", name))
        bodies[shard] = self._within_limit(encode_with(message, as_bytes(body)), shard)
        call = call_with_bytes(Op.CALL, bodies, tag=1 + secrets.randbits(63))
        return cluster.finish(call, f"the call of {name!r}").reply(shard)

    def exchange(self, table: str, payload: "Buffer") -> int:
        """Sends one raw version 1 payload, and returns the last committed step, or -1."""
        cluster, body = self._cluster, bytes(as_bytes(payload))
        if len(cluster.urls) != 1:
            raise ValueError("exchange() needs a client of one shard, since a payload is not split")
        deadline = cluster.deadline()
        found = self._known_tables.find(_checks.label("the table's name", table), deadline)
        call = call_with_bytes(Op.EXCHANGE, [self._within_limit(body, 0)], found.ids)
        return read_answer(cluster.finish(call, "an exchange", deadline).reply(0))

    def _within_limit(self, body: bytes, shard: int) -> bytes:
        if len(body) > (limit := self._cluster.welcomes[shard].frame_bytes):
            raise error(
                Code.LIMIT_EXCEEDED,
                f"the request has {len(body):,} bytes, and the server's limit frame_bytes is "
                f"{limit:,}; send it in parts, or raise the limit",
            )
        return body

    def before_close(self, finish: Callable[[], object]) -> None:
        """Has `close()`, or else the program's end, call `finish` once, and fail if that raises."""

        def finish_once(_: _unfinished.Leaving) -> None:
            _unfinished.discard(finish_once)
            finish()

        self._cluster.driver.check_usable()
        _unfinished.add(self._cluster, finish_once)

    def close(self) -> None:
        """Sends the batches that its sessions hold, waits for its saves, and hangs up.

        It raises if that fails, or for a failure in the background that no call has raised yet,
        and is closed all the same. A session outside `Sync` that has no `job` is closed too. Any
        other's rank is then absent, as if dead.
        """
        self._close(None)

    def _close(self, cause: BaseException | None) -> None:
        try:
            _unfinished.finish_client(self._cluster, cause)
        finally:
            self._collected.detach()
            self._owned.pop_all().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        cause: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(cause)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Client cannot be pickled; pass its URLs, and call stepwire.connect(urls) in the "
            "other process"
        )

    def __repr__(self) -> str:
        return f"<Client of {self._cluster.urls}>"
