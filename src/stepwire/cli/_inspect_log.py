"""`stepwire inspect`, on the log of a server's data directory."""

import contextlib
from collections import Counter, defaultdict
from pathlib import Path

from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._share import open_share
from stepwire.cli._moving import counted
from stepwire.cli._terminal import say
from stepwire.coordinator._events import Stepped
from stepwire.log import _changes as notes
from stepwire.log._data_directory import DataDirectory
from stepwire.log._decoding import decode
from stepwire.log._records import damaged, read_start, records
from stepwire.log._writer import Kind

_CHANGES = {notes.Assigned: "assign", notes.Deleted: "delete", notes.Dropped: "drop"}


def is_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"swlg"


def inspect_logs(path: Path, quick: bool) -> bool:
    """Inspects the logs that a recovery would replay, and returns whether there are any."""
    directory = DataDirectory(path)
    generations, start, whole_bytes = directory.generations(), None, None
    if (state := directory.newest_state()) is not None:
        open_share(state)  # The state may have lost its manifest.
    for generation in generations:
        file = directory.file("log", generation)
        if start and whole_bytes is not None and directory.is_cut_off(start, whole_bytes):
            say(f"{file}: never synced, and cut off from the log before it, so a start drops it")
            break
        start, end = inspect_log(file, quick)
        if whole_bytes is not None:
            directory.check_follows(generation, start, whole_bytes)
        whole_bytes = end
    return bool(generations)


def inspect_log(path: Path, quick: bool) -> tuple[notes.Start, int | None]:
    """Returns the log's first record and, unless `quick`, where its whole records end."""
    size = path.stat().st_size
    with contextlib.closing(records(path)) as each:
        start = read_start(path, record := next(each, None))
        assert record is not None
        say(f"{path}: log {start.generation} of server {start.server}, format {start.format}")
        if quick:
            say(f"  {size:,} bytes: not checked")
            return start, None
        tables: dict[int, notes.Created | LiveTable]
        tables = {table.created.table: table.created for table in start.tables}
        changes: defaultdict[int, Counter[str]] = defaultdict(Counter)
        loading: dict[int, list[LiveTable]] = {}
        note, repairs = None, 0
        for record in each:
            if record.kind == Kind.MARK:
                continue
            try:
                note, _ = decode(record, lambda table: tables[table].settings.dim)
            except ValueError as cause:
                raise damaged(path, f"the record at byte {record.start:,}: {cause}") from None
            match note:
                case Stepped():
                    for part in note.tables:
                        changes[part.table]["skip" if part.is_skipped else "step"] += 1
                case notes.Created():
                    tables[note.table] = note
                case notes.Assigned() | notes.Deleted() | notes.Dropped():
                    changes[note.table][_CHANGES[type(note)]] += 1
                case notes.Settled() if note.settle.resend:
                    repairs += 1
                case notes.LoadBegan():
                    loading[note.load] = note.begin.tables
                case notes.LoadEnded():
                    for table, loaded in zip(
                        note.tables or (), loading.pop(note.load, ()), strict=False
                    ):
                        tables[table] = loaded
                        changes[table]["load"] += 1
    for table, described in tables.items():
        made = ", ".join(counted(count, what) for what, count in changes[table].items())
        say(f"  table {described.name!r}: {made or 'no change'}")
    if repairs:
        say(f"  {counted(repairs, 'repair')} brought the shards level")
    say(f"  {record.end:,} bytes: every checksum matches")
    if isinstance(note, notes.Stopped):
        say("  the server stopped cleanly")
    elif size > record.end:
        say(f"  then {size - record.end:,} bytes of an unfinished record, which a start drops")
    return start, record.end
