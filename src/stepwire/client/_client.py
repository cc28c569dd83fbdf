"""A client, as its users see it."""

import _thread
import contextlib
import secrets
import threading
import weakref
from typing import TYPE_CHECKING, Any, NoReturn, Self

import msgspec
from numpy.typing import ArrayLike

from stepwire.client import _loading, _saving
from stepwire.client._call import call_with_bytes
from stepwire.client._cluster import Cluster
from stepwire.client._dense import Dense, attach_dense, create_dense
from stepwire.client._remote import RemoteTable, drop
from stepwire.client._table import Table
from stepwire.store._checkpoint_reader import Paths
from stepwire.store._files import PathLike
from stepwire.store._settings import Admission, Initializer, Optimizer, Partition, TableSettings
from stepwire.wire import _checks
from stepwire.wire._codec import as_bytes, read_answer
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._messages import HandlerCall, encode_with
from stepwire.wire._stats_messages import Stats

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Client:
    """The connections to every shard. Get one from `connect()`. Threads may share it."""

    def __init__(self, cluster: Cluster, owned: contextlib.ExitStack) -> None:
        self._cluster = cluster
        self._found: dict[str, RemoteTable] = {}
        owned.callback(cluster.driver.close)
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
        self._found[name] = RemoteTable.find(self._cluster, name, settings)
        return Table(self._found[name])

    def dense(
        self, name: str, initial: ArrayLike | None = None, *, optimizer: Optimizer | None = None
    ) -> Dense:
        """A parameter that is pulled and committed whole. Without `initial`, attaches to one.

        Every rank may give `initial`: values that the servers already have stay as they are.
        """
        _checks.label("the parameter's name", name)
        if initial is not None:
            return create_dense(self._cluster, name, initial, optimizer)
        if optimizer is not None:
            raise ValueError("optimizer needs initial as well; to attach, give the name alone")
        return attach_dense(self._cluster, name)

    def drop(self, name: str) -> bool:
        """Removes a table or a dense parameter, and frees its memory. False if there is none.

        It may have no session. Whoever still has a handle to it gets `state_lost`.
        """
        self._found.pop(_checks.label("the table's name", name), None)
        return drop(self._cluster, name)

    def stats(self) -> list[dict[str, Any]]:
        """Each shard's tables, memory, sessions and step latency; see docs/operating.md."""
        cluster = self._cluster
        call = cluster.finish(call_with_bytes(Op.STATS, [b""] * len(cluster.urls)), "for its stats")
        return [
            {"url": url, **msgspec.to_builtins(stats)}
            for url, stats in zip(cluster.urls, cluster.replies(call, Stats), strict=True)
        ]

    def save(self, path: PathLike, base: Paths | None = None) -> None:
        """Writes every table to a directory, in place of the checkpoint that it has, if any.

        With `base`, an earlier checkpoint, it writes only what differs from that. Steps and other
        writes wait meanwhile. Save from one rank, between two of its commits.
        """
        _saving.save(self._cluster, path, base)

    def load(self, path: Paths) -> None:
        """Replaces the tables that a checkpoint has, or creates them, on any number of shards.

        A list gives the servers' shares of a `checkpoint()`, or a base and its deltas in order.
        Nothing changes until all is checked. No rank may have a session on those tables.
        """
        _loading.load(self._cluster, path)
        self._found.clear()

    def checkpoint(self, name: str) -> None:
        """As `save`, but each server writes its own share, to `data_dir/checkpoints/name`."""
        _saving.checkpoint(self._cluster, name)

    def restore(self, name: str) -> None:
        """As `load`, but each server reads the share that `checkpoint(name)` had it write."""
        _loading.restore(self._cluster, name)
        self._found.clear()

    def call(self, name: str, body: "Buffer" = b"", shard: int = 0) -> bytes:
        """Runs one of a server's `handlers` on `body`, at most once, and returns its result."""
        cluster = self._cluster
        shard = _checks.integer("shard", shard, 0, len(cluster.urls) - 1)
        bodies: list[bytes | None] = [None] * len(cluster.urls)
        message = HandlerCall(_checks.label("the handler's name", name))
        bodies[shard] = self._within_limit(encode_with(message, as_bytes(body)), shard)
        call = call_with_bytes(Op.CALL, bodies, ticket=1 + secrets.randbits(63))
        return cluster.finish(call, f"the call of {name!r}").reply(shard)

    def exchange(self, table: str, payload: "Buffer") -> int:
        """Sends one raw version 1 payload, and returns the last committed step, or -1."""
        cluster, body = self._cluster, bytes(as_bytes(payload))
        if len(cluster.urls) != 1:
            raise ValueError("exchange() needs a client of one shard, since a payload is not split")
        if _checks.label("the table's name", table) not in self._found:
            self._found[table] = RemoteTable.find(cluster, table, None)
        call = call_with_bytes(Op.EXCHANGE, [self._within_limit(body, 0)], self._found[table].ids)
        return read_answer(cluster.finish(call, "an exchange").reply(0))

    def _within_limit(self, body: bytes, shard: int) -> bytes:
        if len(body) > (limit := self._cluster.welcomes[shard].frame_bytes):
            raise error(
                Code.LIMIT_EXCEEDED,
                f"the request has {len(body):,} bytes, and the server's limit frame_bytes is "
                f"{limit:,}; send it in parts, or raise the limit",
            )
        return body

    def close(self) -> None:
        """Ends the connections. An open session's rank is then absent, as if it had died."""
        self._collected.detach()
        self._owned.pop_all().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Client cannot be pickled; pass its URLs, and call stepwire.connect(urls) in the "
            "other process"
        )

    def __repr__(self) -> str:
        return f"<Client of {self._cluster.urls}>"
