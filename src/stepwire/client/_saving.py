"""`Client.save` and `Client.checkpoint`."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stepwire.client._call import Call
from stepwire.client._cluster import Cluster
from stepwire.client._remote import half_loaded
from stepwire.client._transfer import Transfer, with_retries
from stepwire.store._checkpoint_reader import Checkpoint, Paths, SavedTable
from stepwire.store._checkpoint_writer import Draft
from stepwire.store._dump import by_shard, fingerprints
from stepwire.store._files import PathLike, as_path
from stepwire.store._manifest import Base, Manifest, TableEntry, new_id
from stepwire.store._part import Layout, Part
from stepwire.store._progress import progress
from stepwire.store._share import read_ahead
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._transfer_messages import Held, ShareRequest, checkpoint_name

# The shards are held one after another, so a step, a new table or a load can come in between.
_PASSING = ("step_mismatch", "unknown_table", "half_loaded")
_FINGERPRINTED_KEY_BYTES = 16


def save(cluster: Cluster, path: PathLike, base: Paths | None) -> None:
    target, earlier = as_path(path), None if base is None else Checkpoint(base)
    if earlier and any(share.directory == target for layer in earlier.layers for share in layer):
        raise ValueError(f"a delta cannot replace {str(target)!r}, which it needs as a base")
    with_retries(partial(_save, cluster, target, earlier), *_PASSING)


def checkpoint(cluster: Cluster, name: str) -> None:
    with_retries(partial(_checkpoint, cluster, checkpoint_name(name)), *_PASSING)


def _save(cluster: Cluster, target: Path, base: Checkpoint | None) -> None:
    manifest = Manifest(new_id(), [])
    if base is not None:
        paths = [os.path.relpath(share.directory, target) for share in base.layers[-1]]
        manifest.base = Base(base.id, paths)
    with Draft(target, manifest.id) as draft:
        with Transfer(cluster, "a save") as transfer:
            manifest.tables = _hold(transfer)
            below = [_table_in(base, table) for table in manifest.tables]
            rows = sum(
                table.rows if saved is None else sum(file.entry.rows for file in saved.files)
                for table, saved in zip(manifest.tables, below, strict=True)
            )
            with progress(f"saving {target.name!r}", rows) as advance:
                for position, (table, saved) in enumerate(zip(manifest.tables, below, strict=True)):
                    if saved is not None:
                        table.delta = True
                        _compare(transfer, position, saved, advance)
                    _fetch(transfer, position, table, draft, advance)
        draft.seal(manifest)
        draft.publish()


def _checkpoint(cluster: Cluster, name: str) -> None:
    with Transfer(cluster, "a checkpoint") as transfer:
        tables = _hold(transfer)
        transfer.ask(Op.WRITE_SHARE, ShareRequest(name, new_id(), [each.clock for each in tables]))
        transfer.follow(f"writing {name!r}", sum(each.rows for each in tables))
        transfer.conclude(Op.PUBLISH)


def _hold(transfer: Transfer) -> list[TableEntry]:
    """Holds every table still, and checks that the shards make up one state."""
    held = transfer.cluster.replies(transfer.ask(Op.SAVE, transfer.begins()), Held)
    names = [{table.name for table in each.tables} for each in held]
    if uneven := set.union(*names) - set.intersection(*names):
        raise error(
            Code.UNKNOWN_TABLE,
            f"table {min(uneven)!r} is on some shards only, so nothing was saved; finish creating, "
            "loading or dropping it",
        )
    if not names[0]:
        # Which is also what a restarted server looks like, and that must not replace a checkpoint.
        raise error(Code.UNKNOWN_TABLE, "the servers have no tables, so nothing was saved")
    tables = []
    for states in zip(*(each.tables for each in held), strict=True):
        name, clocks = states[0].name, [state.clock for state in states]
        if len({state.load for state in states}) > 1:
            raise half_loaded(name)
        if len(set(clocks)) > 1 and all(state.synchronous for state in states):
            raise error(
                Code.STEP_MISMATCH,
                f"the shards of table {name!r} have committed {clocks} steps, so nothing was "
                "saved; save from a rank, between two of its commits",
            )
        settings = transfer.cluster.settings(0, states[0].settings)
        tables.append(TableEntry(name, settings, max(clocks), sum(each.rows for each in states)))
    return tables


def _table_in(base: Checkpoint | None, table: TableEntry) -> SavedTable | None:
    """None if the table has to be saved whole."""
    saved = None if base is None else base.tables.get(table.name)
    if saved is None or saved.settings.differences(table.settings) or saved.clock > table.clock:
        return None
    return saved


def _compare(
    transfer: Transfer, position: int, saved: SavedTable, advance: Callable[[int], object]
) -> None:
    """Tells each shard what the base has of its keys."""
    frame_bytes = min(welcome.frame_bytes for welcome in transfer.cluster.welcomes)
    at_once = frame_bytes // _FINGERPRINTED_KEY_BYTES
    for part in read_ahead(saved.files):
        keys, prints = fingerprints(part)
        shares = by_shard(keys, transfer.shards, saved.settings.partition == "hash")
        for start in range(0, max(map(len, shares)), at_once):
            pieces = [share[start : start + at_once] for share in shares]
            bodies = [
                keys[at].tobytes() + prints[at].tobytes() if len(at) else None for at in pieces
            ]
            transfer.send(Op.COMPARE, position, bodies)
        advance(len(part.keys))


def _fetch(
    transfer: Transfer,
    position: int,
    table: TableEntry,
    draft: Draft,
    advance: Callable[[int], object],
) -> None:
    """Asks the shards for parts in turn, until each has given its last."""
    layout, unfinished = Layout.of(table.settings), deque(range(transfer.shards))

    def take(shard: int, call: Call) -> None:
        if data := call.reply(shard):
            part = Part(layout, data)
            draft.add(table, part)
            advance(0 if table.delta else len(part.keys))
        elif shard in unfinished:
            unfinished.remove(shard)

    while unfinished:
        bodies: list[bytes | None] = [None] * transfer.shards
        shard = unfinished[0]
        bodies[shard] = b""
        unfinished.rotate(-1)
        transfer.send(Op.GET_PART, position, bodies, partial(take, shard))
    transfer.drain()
