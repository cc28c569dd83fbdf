"""`Client.save` and `Client.checkpoint`."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from stepwire._disk._files import PathLike, as_path
from stepwire._disk._progress import progress
from stepwire.checkpoint._chain import DeltaBase, saved_over
from stepwire.checkpoint._checkpoint import Paths, SavedTable, as_paths
from stepwire.checkpoint._columns import by_shard, fingerprints
from stepwire.checkpoint._draft import Draft, is_being_written
from stepwire.checkpoint._manifest import Manifest, TableEntry, new_id
from stepwire.checkpoint._part import Layout, Part
from stepwire.checkpoint._share import open_share, read_ahead
from stepwire.checkpoint._transfer_messages import ShareRequest, checkpoint_name
from stepwire.client.checkpoints._common_snapshot import PASSING, SnapshotTable, take_snapshots
from stepwire.client.checkpoints._pending import PendingSave
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.client.rpc._call import Call
from stepwire.client.rpc._cluster import Cluster
from stepwire.wire import _checks
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error

_FINGERPRINTED_KEY_BYTES = 16
_BASE_POLL_SECONDS = 0.02


def save(
    cluster: Cluster, path: PathLike, base: Paths | None, names: Iterable[str] | None, waits: bool
) -> PendingSave | None:
    if isinstance(names, str):
        raise TypeError(f"tables must be a list of names, not {names!r}")
    wanted = None if names is None else {_checks.label("a table's name", name) for name in names}
    if wanted is not None and not wanted:
        raise ValueError("tables is empty; leave it out to save them all")
    bases = None if base is None else as_paths(base)
    return _run(cluster, "a save", partial(_save, as_path(path), bases, wanted), waits)


def checkpoint(cluster: Cluster, name: str, waits: bool) -> PendingSave | None:
    return _run(cluster, "a checkpoint", partial(_checkpoint, checkpoint_name(name)), waits)


def _run(
    cluster: Cluster, what: str, attempt: Callable[[Transfer], None], waits: bool
) -> PendingSave | None:
    if not waits:
        return PendingSave(cluster, what, lambda transfer: transfer.retry(attempt, *PASSING))
    Transfer(cluster, what).retry(attempt, *PASSING)
    return None


def _save(
    target: Path, bases: list[Path] | None, wanted: set[str] | None, transfer: Transfer
) -> None:
    manifest, base = Manifest(new_id(), []), None
    if bases is not None:
        base = _open_base(bases, target, transfer.cluster)
        manifest.base = base.link
    with Draft(target, manifest.id, is_private=False) as draft, transfer:
        held = take_snapshots(transfer, wanted, id=manifest.id, base=base and base.id)
        # A save that begins later than this has the newer state, and may well replace the base.
        if base is not None and not _is_in_place(base):
            raise saved_over()
        transfer.fix()
        manifest.tables = [table.entry for table in held]
        _fill(transfer, draft, held, base, f"saving {target.name!r}")
        draft.seal(manifest)
        draft.publish()
        transfer.has_saved = True


def _open_base(paths: list[Path], target: Path, cluster: Cluster) -> DeltaBase:
    """Waits for any save that is replacing the base, since a delta of the old one would be lost."""
    deadline = cluster.deadline()

    def await_saves(directories: list[Path]) -> bool:
        has_waited = False
        while busy := next(filter(is_being_written, directories), None):
            if deadline.has_passed:
                raise error(
                    Code.FILE_ERROR,
                    f"after {cluster.timeout:g} s, a save is still writing {str(busy)!r}, which "
                    "this delta needs as a base, so nothing was saved; wait() for that save first",
                )
            time.sleep(_BASE_POLL_SECONDS)
            has_waited = True
        return has_waited

    await_saves(paths)
    base = DeltaBase(paths, target)
    # A save over an earlier link of the chain ends it, which opening it again then reports.
    return DeltaBase(paths, target) if await_saves(base.directories) else base


def _is_in_place(base: DeltaBase) -> bool:
    if any(map(is_being_written, base.directories)):
        return False
    return any(open_share(share.directory).manifest.id == base.id for share in base.shares)


def _fill(
    transfer: Transfer, draft: Draft, held: list[SnapshotTable], base: DeltaBase | None, title: str
) -> None:
    below: dict[int, SavedTable] = {}  # The tables that have to be compared, by position.
    for position, entry, shards in held:
        knows = [state.delta for state in shards]
        if base is not None and (any(knows) or _can_compare(base, entry)):
            entry.delta = True
            if not all(knows):
                below[position] = base.whole.tables[entry.name]
    rows = sum(table.entry.rows for table in held if not table.entry.delta)
    rows += sum(file.entry.rows for saved in below.values() for file in saved.files)
    with progress(title, rows) as advance:
        for position, saved in below.items():
            _compare(transfer, held[position], saved, advance)
        _fetch(transfer, [table.entry for table in held], draft, advance)


def _checkpoint(name: str, transfer: Transfer) -> None:
    with transfer:
        checkpoint_id = new_id()
        tables = [table.entry for table in take_snapshots(transfer, None, id=checkpoint_id)]
        clocks, skips = [each.clock for each in tables], [each.skipped for each in tables]
        transfer.ask(Op.WRITE_SHARE, ShareRequest(name, checkpoint_id, clocks, skips))
        transfer.fix()
        transfer.await_shares(f"writing {name!r}", sum(each.rows for each in tables))
        transfer.conclude(Op.PUBLISH)
        transfer.has_saved = True


def _can_compare(base: DeltaBase, table: TableEntry) -> bool:
    """False if the table has to be saved whole."""
    saved = base.tables.get(table.name)
    if saved is None or saved.settings.differences(table.settings):
        return False
    return saved.clock - saved.skipped <= table.clock - table.skipped


def _compare(
    transfer: Transfer, table: SnapshotTable, saved: SavedTable, advance: Callable[[int], object]
) -> None:
    """Tells each shard what the base has of its keys, unless it knows what has changed."""
    frame_bytes = min(welcome.frame_bytes for welcome in transfer.cluster.welcomes)
    at_once = frame_bytes // _FINGERPRINTED_KEY_BYTES
    for part in read_ahead(saved.files):
        keys, prints = fingerprints(part)
        shares = by_shard(keys, transfer.shards, saved.settings.partition == "hash")
        for start in range(0, max(map(len, shares)), at_once):
            pieces = [share[start : start + at_once] for share in shares]
            bodies = [
                None if state.delta or not len(at) else keys[at].tobytes() + prints[at].tobytes()
                for at, state in zip(pieces, table.shards, strict=True)
            ]
            transfer.send(Op.COMPARE, table.position, bodies)
        advance(len(part.keys))


def _fetch(
    transfer: Transfer,
    tables: list[TableEntry],
    draft: Draft,
    advance: Callable[[int], object],
) -> None:
    """Asks the shards for parts in turn, until each has given its last."""
    unfinished = deque(range(transfer.shards))

    def take(shard: int, call: Call) -> None:
        if data := call.reply(shard):
            if (position := call.tag(shard)) >= len(tables):
                raise transfer.cluster.bad_reply(shard, "a part is for no table of the save")
            table = tables[position]
            part = Part(Layout.of(table.settings), data)
            draft.add(table, part)
            advance(0 if table.delta else len(part.keys))
        elif shard in unfinished:
            unfinished.remove(shard)

    while unfinished:
        bodies: list[bytes | None] = [None] * transfer.shards
        shard = unfinished[0]
        bodies[shard] = b"{}"
        unfinished.rotate(-1)
        transfer.send(Op.NEXT_PART, 0, bodies, partial(take, shard))
    transfer.drain()
