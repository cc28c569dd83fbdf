"""Changing and counting a table's rows outside a session."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwire.checkpoint._columns import by_shard
from stepwire.client.rpc._call import call_with_bytes
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.store._capabilities import Capability, not_offered
from stepwire.store._native import slot_floats
from stepwire.store._settings import SGD
from stepwire.wire._arrays import as_floats, as_keys
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Assign, encode_with

Keys = NDArray[np.uint64]
Rows = NDArray[np.float32]
_Positions = NDArray[np.uint32] | slice

# A request is applied whole, and holds up the server's other clients while it is.
_REQUEST_BYTES_MAX = 32 << 20
# A call that needs several requests is not atomic anyway, and malloc reuses the memory of these.
_PIECE_BYTES = 8 << 20
_MESSAGE_BYTES_MAX = 64


def count_rows(table: RemoteTable, deadline: Deadline | None = None) -> int:
    counts = [each.rows for each in table.status(deadline)]
    if None in counts:
        raise not_offered(Capability.COUNT_ROWS, table.name)
    return sum(filter(None, counts))


def assign(
    table: RemoteTable,
    given_keys: Any,
    given_rows: Any,
    replace: bool = True,
    deadline: Deadline | None = None,
    slots: Any = None,
) -> None:
    keys, rows, dim = as_keys(given_keys), as_floats(given_rows), table.settings.dim
    if rows.shape != (*keys.shape, dim) and (keys.size or rows.size):
        raise ValueError(f"rows must have shape {(*keys.shape, dim)}, not {rows.shape}")
    if keeps_slots := isinstance(slots, str):
        keeps_slots = _has_slots_to_keep(table, slots)
    elif slots is not None:
        rows = _with_slots(table, rows, as_floats(slots))
        dim = rows.shape[-1]
    keys, rows = keys.ravel(), rows.reshape(-1, dim)
    if rows.size and not np.isfinite([rows.min(), rows.max()]).all():
        key = keys[np.isfinite(rows).all(axis=1).argmin()]
        raise error(Code.NOT_FINITE, f"the row for key {key} is not finite; nothing was assigned")

    def body(positions: _Positions) -> bytes:
        message = Assign(replace, dim - table.settings.dim, keeps_slots)
        return encode_with(message, keys[positions].data, rows[positions].data)

    # Without `replace`, a key keeps its row from the first request that has it.
    row_bytes = keys.itemsize + rows.itemsize * dim
    _send(table, Op.ASSIGN, keys, row_bytes, body, deadline, from_the_end=not replace)


def _has_slots_to_keep(table: RemoteTable, slots: str) -> bool:
    if slots != "keep":
        raise ValueError(f"slots must be an array or 'keep', not {slots!r}")
    if hasattr(rule := table.settings.optimizer, "l1"):
        raise ValueError(
            f"{type(rule).__name__} computes each row from its slots, so keeping them would undo "
            "the assignment; leave `slots` out"
        )
    return not isinstance(rule, SGD)


def _with_slots(table: RemoteTable, rows: Rows, slots: Rows) -> Rows:
    if not rows.size and not slots.size:
        return np.empty((0, table.settings.dim + slot_floats(table.settings)), np.float32)
    if slots.shape != (shape := (*rows.shape[:-1], slot_floats(table.settings))):
        raise ValueError(f"slots must have shape {shape} for this optimizer, not {slots.shape}")
    return np.concatenate([rows, slots], axis=-1)


def delete(table: RemoteTable, given_keys: Any) -> None:
    keys = as_keys(given_keys).ravel()
    _send(table, Op.DELETE, keys, keys.itemsize, lambda positions: keys[positions].tobytes())


def _send(
    table: RemoteTable,
    op: Op,
    keys: Keys,
    row_bytes: int,
    body: Callable[[_Positions], bytes],
    deadline: Deadline | None = None,
    *,
    from_the_end: bool = False,
) -> None:
    """Sends each shard its own keys, in order, in requests of bounded size.

    `deadline` is for the first request. Each later one has the whole timeout.
    """
    cluster = table.cluster
    limit = min(_REQUEST_BYTES_MAX, *(welcome.frame_bytes for welcome in cluster.welcomes))
    at_once = (limit - _MESSAGE_BYTES_MAX) // row_bytes
    if at_once == 0:
        raise error(
            Code.LIMIT_EXCEEDED,
            f"one row takes {row_bytes:,} bytes, and the server's limit frame_bytes is {limit:,}",
        )
    # The keys are copied, since they are read twice and another thread may change the caller's.
    groups = by_shard(keys.copy(), len(table.ids), table.settings.partition == "hash")
    if (most := max(map(len, groups))) > at_once:
        at_once = min(at_once, _PIECE_BYTES // row_bytes)
    for start in range(0, most, at_once)[:: -1 if from_the_end else 1]:
        pieces = [positions[start : start + at_once] for positions in groups]
        bodies: list[bytes | None] = (
            [body(piece) if len(piece) else None for piece in pieces]
            if pieces[1:]
            else [body(slice(start, start + at_once))]  # A slice saves the rows one copy.
        )
        call = call_with_bytes(op, bodies, table.ids)
        try:
            cluster.finish(call, f"a request to {op.name.lower()}", deadline)
        except StepwireError as failure:
            if min(most, at_once) < len(keys):
                failure.message += (
                    ". That was one of this call's requests, and others may have been applied; "
                    "it is safe to repeat the call"
                )
            raise
        deadline = None
