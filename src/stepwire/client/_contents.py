"""Changing and listing a table's rows outside a session."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwire.client._call import call_with_bytes
from stepwire.client._remote import RemoteTable
from stepwire.store._dump import by_shard
from stepwire.store._plugins import only_pulls_and_applies
from stepwire.wire._arrays import as_floats, as_keys
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._messages import Assign, Scan, Status, encode_with

Keys = NDArray[np.uint64]
Rows = NDArray[np.float32]

# A request is applied whole, and holds up the server's other clients while it is.
_REQUEST_BYTES_MAX = 32 << 20
_MESSAGE_BYTES_MAX = 64


def status(table: RemoteTable) -> list[Status]:
    """Of a table whose rows the servers can count and list."""
    statuses = table.status()
    if any(each.rows is None for each in statuses):
        raise only_pulls_and_applies(f"table {table.name!r}")
    return statuses


def assign(table: RemoteTable, given_keys: Any, given_rows: Any, replace: bool = True) -> None:
    keys, rows, dim = as_keys(given_keys), as_floats(given_rows), table.settings.dim
    if rows.shape != (*keys.shape, dim) and (keys.size or rows.size):
        raise ValueError(f"rows must have shape {(*keys.shape, dim)}, not {rows.shape}")
    keys, rows = keys.ravel(), rows.reshape(-1, dim)
    if rows.size and not np.isfinite([rows.min(), rows.max()]).all():
        key = keys[np.isfinite(rows).all(axis=1).argmin()]
        raise error(Code.NOT_FINITE, f"the row for key {key} is not finite; nothing was assigned")

    def body(share: NDArray[np.uint32]) -> bytes:
        return encode_with(Assign(replace), keys[share].data, rows[share].data)

    _send(table, Op.ASSIGN, keys, keys.itemsize + rows.itemsize * dim, body)


def delete(table: RemoteTable, given_keys: Any) -> None:
    keys = as_keys(given_keys).ravel()
    _send(table, Op.DELETE, keys, keys.itemsize, lambda share: keys[share].tobytes())


def _send(
    table: RemoteTable,
    op: Op,
    keys: Keys,
    row_bytes: int,
    body: Callable[[NDArray[np.uint32]], bytes],
) -> None:
    """Sends each shard its own keys, in order, in requests of bounded size."""
    cluster = table.cluster
    limit = min(_REQUEST_BYTES_MAX, *(welcome.frame_bytes for welcome in cluster.welcomes))
    at_once = (limit - _MESSAGE_BYTES_MAX) // row_bytes
    if at_once == 0:
        raise error(
            Code.LIMIT_EXCEEDED,
            f"one row takes {row_bytes:,} bytes, and the server's limit frame_bytes is {limit:,}",
        )
    # A copy, since the keys are read twice and another thread may change the caller's.
    shares = by_shard(keys.copy(), len(table.ids), table.settings.partition == "hash")
    for start in range(0, max(map(len, shares)), at_once):
        pieces = [share[start : start + at_once] for share in shares]
        bodies = [body(piece) if len(piece) else None for piece in pieces]
        cluster.finish(call_with_bytes(op, bodies, table.ids), f"a request to {op.name.lower()}")


def batches(
    table: RemoteTable, pull: Callable[[Keys], Rows], size: int
) -> Iterator[tuple[Keys, Rows]]:
    at_first = status(table)

    def check_unchanged() -> None:
        if [each.version for each in table.status()] != [each.version for each in at_first]:
            raise error(
                Code.TABLE_CHANGED,
                f"table {table.name!r} changed while it was being listed, so rows could be skipped "
                "or repeated; list it again while nothing trains, assigns or deletes",
            )

    for shard, first in enumerate(at_first):
        for page in range(first.pages or 0):
            requests: list[Scan | None] = [None] * len(at_first)
            requests[shard] = Scan(page)
            call = table.cluster.finish(table.cluster.call(Op.SCAN, requests, table.ids), "a scan")
            if len(listed := call.reply(shard)) % 8:
                raise table.cluster.bad_reply(shard, f"{len(listed):,} bytes do not make keys")
            keys = np.frombuffer(listed, np.uint64)
            for start in range(0, len(keys), size):
                batch = keys[start : start + size].copy()
                rows = pull(batch)
                check_unchanged()
                yield batch, rows
    check_unchanged()
