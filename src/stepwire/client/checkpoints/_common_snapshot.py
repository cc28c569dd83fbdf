"""Has every shard take a snapshot at one step, for a save, a digest or a listing."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwire.checkpoint._manifest import TableEntry, highest_clock
from stepwire.checkpoint._part import Layout, Part
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.client.rpc._call import call_with_bytes
from stepwire.client.rpc._remote_table import RemoteTable, half_loaded
from stepwire.store._plugins import needs_native_table
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Digest
from stepwire.wire._transfer_messages import NextPart, Rewind, SnapshotTables, TableState

# The shards are held one after another, so a step, a new table or a load can come in between.
PASSING = ("step_mismatch", "unknown_table", "half_loaded")


class SnapshotTable(NamedTuple):
    position: int
    entry: TableEntry
    shards: tuple[TableState, ...]


def hold(transfer: Transfer, wanted: set[str] | None, **options: Any) -> list[SnapshotTable]:
    """Checks that the shards agree. Without an `id`, they may be at different steps."""
    begins = transfer.begins(only=wanted and sorted(wanted), **options)
    held = transfer.cluster.replies(transfer.ask(Op.SAVE, begins), SnapshotTables)
    names = [{table.name for table in each.tables} for each in held]
    if uneven := set.union(*names) - set.intersection(*names):
        raise error(
            Code.UNKNOWN_TABLE,
            f"table {min(uneven)!r} is on some shards only, so nothing was saved; finish creating, "
            "loading or dropping it",
        )
    if missing := (wanted or set()) - names[0]:
        raise error(Code.UNKNOWN_TABLE, f"there is no table {min(missing)!r}, so nothing was saved")
    if not names[0]:
        # Which is also what a restarted server looks like, and that must not replace a checkpoint.
        raise error(Code.UNKNOWN_TABLE, "the servers have no tables, so nothing was saved")
    tables, shards = [], [each.tables for each in _rewound(transfer, held)]
    for position, states in enumerate(zip(*shards, strict=True)):
        name, clocks = states[0].name, [state.clock for state in states]
        if wanted is not None and name not in wanted:
            continue
        if "id" in options and len({state.load for state in states}) > 1:
            raise half_loaded(name)
        if "id" in options and len(set(clocks)) > 1 and all(each.synchronous for each in states):
            raise error(
                Code.STEP_MISMATCH,
                f"the shards of table {name!r} have committed {clocks} steps, so nothing was "
                "saved; save from a rank, between two of its commits",
            )
        settings = transfer.cluster.settings(0, states[0].settings)
        (clock, skipped), rows = highest_clock(states), sum(each.rows for each in states)
        entry = TableEntry(name, settings, clock, rows, skipped=skipped)
        tables.append(SnapshotTable(position, entry, states))
    return tables


def _rewound(transfer: Transfer, held: list[SnapshotTables]) -> list[SnapshotTables]:
    """Has each shard that is a step ahead give its tables as they were before that step."""
    if transfer.shards == 1 or transfer.cluster.frame_version < 2:
        return held
    ahead: list[list[int]] = [[] for _ in held]
    for position, states in enumerate(zip(*(each.tables for each in held), strict=True)):
        uneven = [state.clock for state in states if not state.synchronous]
        common = max([min(state.clock for state in states), *uneven])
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
            hold(transfer, {table.name})
            sums[:] = cluster.replies(transfer.ask(Op.DIGEST_SNAPSHOT), Digest)

    if len(table.ids) > 1 and cluster.frame_version > 1:
        _check_is_native(table)
        Transfer(cluster, "for a digest").retry(at_one_step)
    else:
        call = call_with_bytes(Op.DIGEST, [b""] * len(table.ids), table.ids)
        sums = cluster.replies(cluster.finish(call, "for a digest"), Digest)
    high, low = sum(each.high for each in sums), sum(each.low for each in sums)
    return f"{high % 2**64:016x}{low % 2**64:016x}"


def batches(
    table: RemoteTable, size: int
) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float32]]]:
    _check_is_native(table)
    table.cluster.require_version_2("batches()")
    layout = Layout.of(table.settings).for_weights()

    def begin(transfer: Transfer) -> None:
        with contextlib.ExitStack() as attempt:
            hold(attempt.enter_context(transfer), {table.name}, is_listing=True)
            listing.push(attempt.pop_all())

    with contextlib.ExitStack() as listing:
        (transfer := Transfer(table.cluster, "a listing")).retry(begin)
        # The shards take turns, so that none has to keep its changed rows aside for long.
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
                    yield part.keys[at : at + size].copy(), part.values[at : at + size].copy()


def _check_is_native(table: RemoteTable) -> None:
    """This also refuses the handle of a table that has been dropped."""
    if any(each.version is None for each in table.status()):
        raise needs_native_table(f"table {table.name!r}")
