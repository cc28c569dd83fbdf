"""Rebuilds a server's tables and sessions from its data directory, and changes no file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._share import open_whole_share, read_ahead
from stepwire.checkpoint._transfer_messages import Load
from stepwire.coordinator._replay import in_order
from stepwire.log._changes import Doubted, Happened, Start, Stopped, UndoPart
from stepwire.log._data_directory import DataDirectory
from stepwire.log._decoding import decode
from stepwire.log._records import Record, damaged, is_cut_short, read_start, records
from stepwire.log._writer import Kind
from stepwire.server.shard._shard import Shard
from stepwire.server.snapshots._installer import Installer
from stepwire.wire._errors import StepwireError

# A shard refuses a change with one of these for its own reasons, and not for the record's.
_OUR_OWN_CODES = ("out_of_memory", "file_error")


@dataclass
class Recovered:
    first_generation: int
    whole_bytes: int
    """The size of the newest log, up to any torn record."""
    earlier_bytes: int
    """The size of the logs before the newest that had to be replayed."""
    unsynced: dict[int, range]
    """For each generation, the bytes of its log that are not known to be on the disk."""
    start: Start
    """The first record of the newest log."""
    has_stopped: bool
    """The server before stopped cleanly."""
    has_hole: bool
    """The logs end at bytes that were written and never reached the disk."""
    cut_off: Path | None
    """A log after the newest, which does not follow what is left of that one."""


def recover(directory: DataDirectory, shard: Shard) -> Recovered | None:
    """Has an empty shard apply all that is there. None if no server has used the directory."""
    if not (generations := directory.generations()):
        return None
    storage, sizes, cut_off = shard.catalog.storage, list[int](), None
    newest: Start | None = None
    storage.set_recovering(True)
    synced = generations[0], 0  # The logs are on the disk up to this generation and byte.
    for generation in generations:
        path = directory.file("log", generation)
        if newest and directory.is_cut_off(newest, sizes[-1]):
            cut_off = path
            break
        with contextlib.closing(records(path)) as each:
            start = read_start(path, record := next(each, None))
            assert record is not None
            if start.generation != generation or (newest and start.server != newest.server):
                raise damaged(path, "it belongs to another server, or has been renamed")
            if not sizes:
                with _making_sense(path, record):
                    _begin(shard, start, directory.newest_state())
            else:
                directory.check_follows(generation, start, sizes[-1])
            synced, has_stopped = synced if record.synced is None else (generation, 0), False
            for record in each:
                synced = synced if record.synced is None else (generation, record.synced)
                if record.kind != Kind.MARK:
                    with _making_sense(path, record):
                        has_stopped |= isinstance(_redo(shard, record, not sizes), Stopped)
                    storage.check_recovered()
        newest, has_hole = start, not is_cut_short(path, record.end)
        sizes.append(record.end)
    storage.set_recovering(False)
    unsynced = {
        number: range(synced[1] if number == synced[0] else 0, size)
        for number, size in enumerate(sizes, generations[0])
        if number >= synced[0]
    }
    return Recovered(
        generations[0], sizes[-1], sum(sizes[:-1]), unsynced, start, has_stopped, has_hole, cut_off
    )


@contextlib.contextmanager
def _making_sense(path: Path, record: Record) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OverflowError) as cause:
        raise damaged(path, f"the record at byte {record.start:,} is wrong ({cause!r})") from None
    except StepwireError as refusal:
        # The first record brings in the state, whose errors name files of their own.
        if not record.start or refusal.code in _OUR_OWN_CODES:
            raise
        raise damaged(path, f"the record at byte {record.start:,} is wrong ({refusal})") from None


def _begin(shard: Shard, start: Start, state: Path | None) -> None:
    """Installs the tables that a log has carried over, and gives them their sessions."""
    share = None if state is None else open_whole_share(state)
    for carried, saved in zip(start.tables, share.manifest.tables if share else (), strict=True):
        created, table = carried.created, LiveTable.of([saved])
        if saved.name != created.name or saved.name in shard.catalog.by_name:
            raise ValueError(f"its state has table {saved.name!r} in another's place")
        table.id, table.model = created.table, created.model
        table.load, table.alters = carried.load, carried.alters
        load = Load(created.shard, created.shards, created.group, [table], carried.note)
        installer = Installer(shard, 0, load)
        installer.add_all(0, read_ahead(share.files(saved) if share else ()))
        installer.swap()
    for table_id, event in in_order({each.created.table: each.events for each in start.tables}):
        shard.apply(Happened(table_id, event))
    shard.apply(Doubted([each.created.table for each in start.tables if each.doubted]))
    shard.apply(start)


def _redo(shard: Shard, record: Record, is_first_log: bool) -> object:
    change, data = decode(record, lambda table: shard.catalog.with_id(table).settings.dim)
    # After an earlier log, the step itself has been replayed and has left its undo record.
    if is_first_log or not isinstance(change, UndoPart):
        shard.apply(change, data)
    return change
