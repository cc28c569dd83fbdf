"""A client, as its users see it."""

import _thread
import contextlib
import weakref
from typing import TYPE_CHECKING, Any, NoReturn, Self

from stepwire.client._call import call_with_bytes
from stepwire.client._cluster import Cluster
from stepwire.client._remote import RemoteTable
from stepwire.client._table import Table
from stepwire.store._settings import Initializer, Optimizer, Partition, TableSettings
from stepwire.wire import _checks
from stepwire.wire._codec import as_bytes, read_answer
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error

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
        self._collected = weakref.finalize(cluster, _thread.start_new_thread, owned.close, ())
        self._collected.atexit = False
        self._owned = owned

    def table(
        self,
        name: str,
        dim: int | None = None,
        *,
        optimizer: Optimizer | None = None,
        initializer: Initializer | None = None,
        partition: Partition | None = None,
    ) -> Table:
        """With `dim`, creates the table, or attaches to one with equal settings (`lr` aside).

        With a name alone, attaches to the table as it is. The defaults are `SGD(lr=0.01)`,
        `Normal(std=0.01, seed=0)` and `"hash"`.
        """
        _checks.label("the table's name", name)
        options = {"optimizer": optimizer, "initializer": initializer, "partition": partition}
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        if dim is None and given:
            raise ValueError(f"{min(given)} needs dim as well; to attach, give the name alone")
        settings = None if dim is None else TableSettings(dim, **given)
        self._found[name] = RemoteTable.find(self._cluster, name, settings)
        return Table(self._found[name])

    def exchange(self, table: str, payload: "Buffer") -> int:
        """Sends one raw version 1 payload, and returns the last committed step, or -1."""
        cluster, body = self._cluster, bytes(as_bytes(payload))
        if len(cluster.urls) != 1:
            raise ValueError("exchange() needs a client of one shard, since a payload is not split")
        if len(body) > (limit := cluster.welcomes[0].frame_bytes):
            raise error(
                Code.LIMIT_EXCEEDED,
                f"the payload has {len(body):,} bytes, and the server's limit frame_bytes is "
                f"{limit:,}; cut the step into more chunks",
            )
        if _checks.label("the table's name", table) not in self._found:
            self._found[table] = RemoteTable.find(cluster, table, None)
        call = call_with_bytes(Op.EXCHANGE, [body], self._found[table].ids)
        return read_answer(cluster.finish(call, "an exchange").reply(0))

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
