"""Rebuilds a server's tables and sessions from its data directory, and changes no file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stepwire.coordinator._events import Event
from stepwire.server._catalog import Catalog
from stepwire.server._contents import assign_rows, delete_rows, native_store
from stepwire.server._table import ServedTable
from stepwire.store import _log_notes as notes
from stepwire.store._checkpoint import StoredTable, read_share
from stepwire.store._data_directory import DataDirectory
from stepwire.store._dump import restore
from stepwire.store._log_reader import Record, damaged, read_start, records
from stepwire.store._log_writer import Kind, StepReplayer
from stepwire.store._native import NativeStorage, NativeStore
from stepwire.store._part import Layout, Part
from stepwire.store._settings import TableSettings
from stepwire.wire._errors import StepwireError
from stepwire.wire._transfer_messages import Begin


@dataclass
class Recovered:
    server: str
    first_generation: int
    generation: int
    whole_bytes: int
    """Of the newest log, up to any torn record."""
    earlier_bytes: int
    """Of the logs before it that had to be replayed."""
    unended_loads: list[int]


def recover(directory: DataDirectory, catalog: Catalog, storage: NativeStorage) -> Recovered | None:
    """Fills an empty catalog. None if no server has used the directory."""
    if not (generations := directory.generations()):
        return None
    replay, server, sizes = _Replay(catalog, storage), "", list[int]()
    for generation in generations:
        path = directory.file("log", generation)
        with contextlib.closing(records(path)) as each:
            start = read_start(path, record := next(each, None))
            assert record is not None
            if start.generation != generation or (sizes and start.server != server):
                raise damaged(path, "it belongs to another server, or has been renamed")
            if not sizes:
                with _making_sense(path, record):
                    replay.begin(start, directory.newest_state())
            else:
                directory.check_follows(generation, start, sizes[-1])
            for record in each:
                with _making_sense(path, record):
                    replay.redo(record)
        server = start.server
        sizes.append(record.end)
    return Recovered(
        server, generations[0], generation, sizes[-1], sum(sizes[:-1]), replay.drop_loads()
    )


@contextlib.contextmanager
def _making_sense(path: Path, record: Record) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OverflowError, RecursionError, msgspec.DecodeError) as cause:
        raise damaged(path, f"the record at byte {record.start:,} is wrong ({cause!r})") from None
    except StepwireError as refusal:
        # The first record brings in the state, whose errors name files of their own.
        if not record.start or refusal.code not in ("bad_size", "not_finite", "bad_checkpoint"):
            raise
        raise damaged(path, f"the record at byte {record.start:,} is wrong ({refusal})") from None


class _Replay:
    def __init__(self, catalog: Catalog, storage: NativeStorage) -> None:
        self._catalog, self._storage = catalog, storage
        self._tables: dict[int, ServedTable] = {}
        self._loads: dict[int, tuple[Begin, list[StoredTable]]] = {}
        self._steps = StepReplayer()

    def begin(self, start: notes.Start, state: Path | None) -> None:
        stored = [] if state is None else read_share(state, self._storage.open)[1]
        for carried, saved in zip(start.tables, stored, strict=True):
            if saved.name != carried.created.name:
                raise ValueError(f"its state has table {saved.name!r} in another's place")
            table = self._serve(carried.created, saved)
            table.load = carried.load
            for event in carried.events:
                table.steps.replay(msgspec.convert(event, Event))

    def redo(self, record: Record) -> None:
        if record.kind == Kind.STEP:
            self._redo_step(record.body)
        elif record.kind == Kind.NOTE:
            self._redo_note(*notes.decode_note(record.body))
        else:
            raise ValueError(f"there is no kind {record.kind}")

    def drop_loads(self) -> list[int]:
        """Those that a crash cut short."""
        unended = list(self._loads)
        for load in unended:
            self._end_load(notes.LoadEnded(load, None))
        return unended

    def _redo_step(self, body: bytes) -> None:
        table_id, clock, session, rank, step = self._steps.read(body)
        table = self._tables[table_id]
        if clock != table.steps.clock:
            raise ValueError(f"step {clock} follows {table.steps.clock} steps")
        table.steps.replay_step(session, rank, step)
        self._steps.apply(table.store, table.settings.dim)

    def _redo_note(self, note: notes.AnyNote, data: bytes) -> None:
        match note:
            case notes.Created():
                self._serve(note, self._empty(note.name, note.settings, 0))
            case notes.Happened():
                self._tables[note.table].steps.replay(msgspec.convert(note.event, Event))
            case notes.Assigned():
                assign_rows(self._tables[note.table], data, note.replace)
            case notes.Deleted():
                delete_rows(self._tables[note.table], data)
            case notes.Dropped():
                self._catalog.drop(dropped := self._tables.pop(note.table))
                native_store(dropped).discard()
            case notes.LoadBegan():
                staged = [self._empty(t.name, t.settings, t.clock) for t in note.begin.tables]
                self._loads[note.load] = note.begin, staged
            case notes.LoadPart():
                table = self._loads[note.load][1][note.position]
                restore(table.store, Part(Layout.of(table.settings), data))
            case notes.LoadEnded():
                self._end_load(note)

    def _end_load(self, note: notes.LoadEnded) -> None:
        begin, staged = self._loads.pop(note.load)
        if note.tables is None:
            for table in staged:
                table.store.discard()
            return
        for table_id, table in zip(note.tables, staged, strict=True):
            place = begin.shard, begin.shards, begin.group
            self._tables[table_id], old = self._catalog.replace(table, *place, note.load, table_id)
            if isinstance(old, NativeStore):
                old.discard()

    def _empty(self, name: str, fields: dict[str, object], clock: int) -> StoredTable:
        settings = TableSettings.from_json(fields)
        return StoredTable(name, settings, clock, self._storage.open(name, settings, clock))

    def _serve(self, created: notes.Created, stored: StoredTable) -> ServedTable:
        place = created.shard, created.shards, created.group
        self._tables[created.table], _ = self._catalog.replace(stored, *place, 0, created.table)
        return self._tables[created.table]
