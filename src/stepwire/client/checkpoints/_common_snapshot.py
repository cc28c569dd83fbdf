"""Has every shard take a snapshot at one step, for a save, a digest or a listing."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._manifest import TableEntry
from stepwire.checkpoint._part import Layout, Part
from stepwire.checkpoint._transfer_messages import NextPart, Rewind, Save, SnapshotTables
from stepwire.client.checkpoints._altering import find_table
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.client.repairs._common_clock import apart, common_clock, have_same_batches
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._remote_table import RemoteTable, mixture
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Digest

# The shards are asked at different moments, so a step, a new table or a load can come in between.
PASSING = ("step_mismatch", "unknown_table", "half_loaded", "half_altered")
_BUSY_PAUSE_SECONDS = 0.05


class SnapshotTable(NamedTuple):
    position: int
    entry: TableEntry
    shards: tuple[LiveTable, ...]


def take_snapshots(
    transfer: Transfer,
    wanted: set[str] | None,
    table_ids: Sequence[int] | None = None,
    **options: Any,
) -> list[SnapshotTable]:
    """Raises one of the PASSING codes unless the shards are of one state.

    With the `table_ids` of a handle, a shard that no longer has that very table refuses.
    """
    only = None if wanted is None else sorted(wanted)
    saves = [Save(*place, only, **options) for place in transfer.places()]
    held = transfer.cluster.replies(transfer.ask(Op.SAVE, saves, table_ids), SnapshotTables)
    names = [{table.name for table in each.tables} for each in held]
    if uneven := set.union(*names) - set.intersection(*names):
        raise error(
            Code.UNKNOWN_TABLE,
            f"table {min(uneven)!r} is on some shards only, so nothing was saved; finish creating "
            "or loading it, remove it with client.drop(), or name the tables to save",
        )
    if missing := (wanted or set()) - names[0]:
        raise error(Code.UNKNOWN_TABLE, f"there is no table {min(missing)!r}, so nothing was saved")
    if not names[0]:
        # A restarted server looks like this too, and it must not replace a checkpoint.
        raise error(Code.UNKNOWN_TABLE, "the servers have no tables, so nothing was saved")
    tables, shards = [], [each.tables for each in _rewound(transfer, held)]
    for position, states in enumerate(zip(*shards, strict=True)):
        _check_agree(transfer.cluster, states)
        tables.append(SnapshotTable(position, TableEntry.of(states), states))
    return tables


def _check_agree(cluster: Cluster, shards: Sequence[LiveTable]) -> None:
    name, clocks = shards[0].name, [shard.clock for shard in shards]
    if fault := mixture(name, (shard.lineage for shard in shards)):
        if fault.code == "half_altered":
            find_table(cluster, name, None, cluster.deadline())  # The next attempt finds it whole.
        raise fault
    is_apart = len(set(clocks)) > 1 and not any(shard.uneven for shard in shards)
    if is_apart or not have_same_batches(shards):
        raise apart(name, clocks)


def _rewound(transfer: Transfer, held: list[SnapshotTables]) -> list[SnapshotTables]:
    """Has each shard that is a step ahead give its tables as they were before that step."""
    if transfer.shards == 1:
        return held
    ahead: list[list[int]] = [[] for _ in held]
    for position, states in enumerate(zip(*(each.tables for each in held), strict=True)):
        common = common_clock(states)
        for shard, state in enumerate(states):
            if state.undoable and state.clock == common + 1:
                ahead[shard].append(position)
    # The others are asked too, since that lets their steps go on.
    rewound = transfer.cluster.replies(
        transfer.ask(Op.REWIND, list(map(Rewind, ahead))), SnapshotTables
    )
    for shard, each in enumerate(rewound):
        if len(each.tables) != len(held[shard].tables):
            raise transfer.cluster.bad_reply(shard, "the tables of a save have changed")
    return rewound


def digest(table: RemoteTable) -> str:
    cluster, sums = table.cluster, list[Digest]()

    def at_one_step(transfer: Transfer) -> None:
        with transfer:
            take_snapshots(transfer, {table.name}, table.ids)
            sums[:] = cluster.replies(transfer.ask(Op.DIGEST), Digest)

    # Every rank of a job may ask at once, so a digest waits for a place among the transfers.
    deadline = cluster.deadline()
    while not sums:
        try:
            Transfer(cluster, "for a digest").retry(at_one_step, *PASSING)
        except StepwireError as failure:
            if failure.code != "limit_exceeded" or deadline.has_passed:
                raise
            time.sleep(_BUSY_PAUSE_SECONDS)
    high, low = sum(each.high for each in sums), sum(each.low for each in sums)
    return f"{high % 2**64:016x}{low % 2**64:016x}"


def batches(
    table: RemoteTable, size: int
) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float32]]]:
    held: list[SnapshotTable] = []

    def begin(transfer: Transfer) -> None:
        with contextlib.ExitStack() as attempt:
            held[:] = take_snapshots(
                attempt.enter_context(transfer), {table.name}, table.ids, is_listing=True
            )
            listing.push(attempt.pop_all())

    with contextlib.ExitStack() as listing:
        (transfer := Transfer(table.cluster, "a listing")).retry(begin, *PASSING)
        layout = Layout.of(held[0].entry.settings).for_weights()
        # The shards take turns, so that none has to keep pre-images for long.
        turns = deque((shard, 0) for shard in range(transfer.shards))
        while turns:
            shard, number = turns.popleft()
            asked = [NextPart(number) if n == shard else None for n in range(transfer.shards)]
            if data := transfer.ask(Op.NEXT_PART, asked).reply(shard):
                turns.append((shard, number + 1))
                try:
                    part = Part(layout, data)
                except StepwireError as fault:
                    raise table.cluster.bad_reply(shard, fault.message) from None
                for at in range(0, len(part.keys), size):
                    transfer.beat()
                    yield part.keys[at : at + size].copy(), part.values[at : at + size].copy()
