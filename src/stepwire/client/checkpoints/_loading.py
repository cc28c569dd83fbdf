"""`Client.load` and `Client.restore`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stepwire._disk._progress import progress
from stepwire.checkpoint._checkpoint import Checkpoint, Paths, common_id
from stepwire.checkpoint._columns import by_shard, take
from stepwire.checkpoint._description import LiveTable, TableDescription
from stepwire.checkpoint._part import HEADER_BYTES_MAX, Part
from stepwire.checkpoint._share import read_ahead
from stepwire.checkpoint._transfer_messages import FoundShare, Load, ShareRequest, checkpoint_name
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.client.rpc._cluster import Cluster
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error

Positions = NDArray[np.uint32]


def load(cluster: Cluster, paths: Paths, discard_old: bool) -> None:
    checkpoint = Checkpoint(paths)
    tables = list(checkpoint.tables.values())
    title = f"loading {checkpoint.layers[-1][0].directory.name!r}"
    rows = sum(file.entry.rows for table in tables for file in table.files)
    load_tables(cluster, tables, lambda at: read_ahead(tables[at].files), discard_old, title, rows)


def load_tables(
    cluster: Cluster,
    tables: Sequence[TableDescription],
    parts: Callable[[int], Iterable[Part]],
    discard_old: bool,
    title: str,
    rows: int,
) -> None:
    """`parts` gives those of the table at a position, afresh for each attempt."""

    def fill(transfer: Transfer) -> None:
        _begin(transfer, tables, discard_old)
        with progress(title, rows) as advance:
            for position, table in enumerate(tables):
                for part in parts(position):
                    _put(transfer, position, part, table.settings.partition == "hash")
                    advance(len(part.keys))

    _replace_tables(cluster, "a load", fill)


def restore(cluster: Cluster, name: str, discard_old: bool) -> None:
    checkpoint_name(name)

    def fill(transfer: Transfer) -> None:
        shares = _find_shares(transfer, name)
        if len({tuple(table.name for table in share.tables) for share in shares}) > 1:
            raise error(Code.BAD_CHECKPOINT, f"the shares of {name!r} have different tables")
        tables = zip(*(share.tables for share in shares), strict=True)
        _begin(transfer, list(map(TableDescription.of, tables)), discard_old)
        transfer.ask(Op.READ_SHARE, ShareRequest(name, shares[0].ids[0]))
        rows = sum(table.rows for share in shares for table in share.tables)
        transfer.await_shares(f"restoring {name!r}", rows)

    _replace_tables(cluster, "a restore", fill)


def _replace_tables(cluster: Cluster, what: str, fill: Callable[[Transfer], None]) -> None:
    def attempt(transfer: Transfer) -> None:
        with transfer:
            fill(transfer)
            transfer.conclude(Op.SWAP)

    transfer = Transfer(cluster, what)
    try:
        transfer.retry(attempt)
    except StepwireError as failure:
        if transfer.has_concluded:
            failure.message += ". Some shards may have taken the checkpoint, so load it again"
        elif transfer.has_discarded:
            failure.message += ". The old tables have been dropped, so load this or another one"
        raise


def _begin(transfer: Transfer, tables: Sequence[TableDescription], discard_old: bool) -> None:
    listed = [LiveTable.of([table]) for table in tables]
    # The shards' histories add up to the checkpoint's.
    blank = [replace(table, history=0) for table in listed]
    transfer.begin(Op.LOAD, [Load(*at, blank if at[0] else listed) for at in transfer.places()])
    if discard_old:
        transfer.has_discarded = True
        transfer.ask(Op.DISCARD)


def _find_shares(transfer: Transfer, name: str) -> list[FoundShare]:
    def find(checkpoint_id: str | None) -> list[FoundShare]:
        call = transfer.ask(Op.FIND_SHARE, ShareRequest(name, checkpoint_id))
        return transfer.cluster.replies(call, FoundShare)

    shares = find(None)
    for shard, share in enumerate(shares):
        if (share.shard, share.shards) != (shard, transfer.shards):
            raise error(
                Code.SHARD_MISMATCH,
                f"{transfer.cluster.name(shard)} has share {share.shard} of {share.shards} of "
                f"checkpoint {name!r}, and there are {transfer.shards} shards now; give the URLs "
                "as they were, or give client.load() a list of the shares' directories",
            )
    agreed = common_id([share.ids for share in shares])
    if agreed is None:
        raise error(
            Code.BAD_CHECKPOINT,
            f"the servers have shares of different checkpoints named {name!r}; check their "
            "data directories, or restore another",
        )
    return shares if all(share.ids[0] == agreed for share in shares) else find(agreed)


def _put(transfer: Transfer, position: int, part: Part, by_hash: bool) -> None:
    """Sends each shard its own entries, in requests that its frames can hold."""
    frame_bytes = min(welcome.frame_bytes for welcome in transfer.cluster.welcomes)
    if transfer.shards == 1 and len(part.data) <= frame_bytes:
        transfer.send(Op.PUT_PART, position, [part.data])
        return
    at_once = (frame_bytes - HEADER_BYTES_MAX) // part.layout.entry_bytes
    if at_once == 0:
        raise error(
            Code.LIMIT_EXCEEDED,
            f"one row with its slots takes {part.layout.entry_bytes:,} bytes, and the server's "
            f"limit frame_bytes is {frame_bytes:,}; raise it",
        )

    def pieces(rows: Positions, counters: Positions, deletions: Positions) -> Iterator[bytes]:
        for start in range(0, len(rows) + len(counters) + len(deletions), at_once):
            chosen, offset = [], start
            for positions in (rows, counters, deletions):
                chosen.append(positions[max(offset, 0) : max(offset + at_once, 0)])
                offset -= len(positions)
            yield take(part, *chosen).data

    columns = part.keys, part.counter_keys, part.deleted
    grouped = [by_shard(keys, transfer.shards, by_hash) for keys in columns]
    for bodies in itertools.zip_longest(*map(pieces, *grouped)):
        transfer.send(Op.PUT_PART, position, list(bodies))
