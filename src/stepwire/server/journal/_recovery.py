"""Rebuilds a server's tables and sessions from its data directory, and changes no file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stepwire.checkpoint._columns import restore, restore_undo
from stepwire.checkpoint._part import Layout, Part
from stepwire.checkpoint._tables import StoredTable, read_share
from stepwire.coordinator import _replay
from stepwire.coordinator._events import Event
from stepwire.log import _notes as notes
from stepwire.log._data_directory import DataDirectory
from stepwire.log._records import Record, damaged, read_start, records
from stepwire.log._writer import Kind, StepReplayer
from stepwire.server.requests._row_requests import assign_rows, delete_rows, native_store
from stepwire.server.shard import _repairs
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._native import NativeStorage, NativeStore
from stepwire.store._settings import TableSettings
from stepwire.wire._errors import StepwireError
from stepwire.wire._transfer_messages import Begin, TableState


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
    unsynced: dict[int, range]
    """For each generation, the bytes of its log that are not known to be on the disk."""
    was_syncing: bool
    """The server before had `fsync`."""
    format: int
    """Of the newest log."""


def recover(directory: DataDirectory, catalog: Catalog, storage: NativeStorage) -> Recovered | None:
    """Fills an empty catalog. None if no server has used the directory."""
    if not (generations := directory.generations()):
        return None
    storage.set_recovering(True)
    replay, server, sizes = _Replay(catalog, storage), "", list[int]()
    synced = generations[0], 0  # Up to this generation and byte.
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
            synced = (generation, 0) if record.follows_sync else synced
            for record in each:
                synced = (generation, record.start) if record.follows_sync else synced
                with _making_sense(path, record):
                    replay.redo(record, is_first_log=not sizes)
                storage.check_recovered()
        server, was_syncing = start.server, record.follows_sync or record.shares_sync
        sizes.append(record.end)
    storage.set_recovering(False)
    unsynced = {
        number: range(synced[1] if number == synced[0] else 0, size)
        for number, size in zip(generations, sizes, strict=True)
        if number >= synced[0]
    }
    return Recovered(
        server,
        generations[0],
        generation,
        sizes[-1],
        sum(sizes[:-1]),
        replay.drop_loads(),
        unsynced,
        was_syncing,
        start.format,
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
        for request in start.applied:
            self._catalog.applied.add(request)
        stored = [] if state is None else read_share(state, self._storage.open)[1]
        summaries = []
        for carried, saved in zip(start.tables, stored, strict=True):
            if saved.name != carried.created.name:
                raise ValueError(f"its state has table {saved.name!r} in another's place")
            table = self._serve(carried.created, saved)
            table.load = carried.load
            summaries.append((table.steps, msgspec.convert(carried.events, list[Event])))
        _replay.restore(summaries, self._catalog.steps_of)

    def redo(self, record: Record, is_first_log: bool) -> None:
        if record.kind in (Kind.STEP, Kind.TABLE_STEP):
            self._redo_step(record)
        elif record.kind == Kind.NOTE:
            note, data = notes.decode_note(record.body)
            # After an earlier log, the step itself has been replayed and has left its undo record.
            if is_first_log or not isinstance(note, notes.UndoPart):
                self._redo_note(note, data)
        else:
            raise ValueError(f"there is no kind {record.kind}")

    def drop_loads(self) -> list[int]:
        """Those that a crash cut short."""
        unended = list(self._loads)
        for load in unended:
            self._end_load(notes.LoadEnded(load, None))
        return unended

    def _redo_step(self, record: Record) -> None:
        lead_id, session, rank, step, parts = self._steps.read(record.kind, record.body)
        lead = self._tables[lead_id].steps
        _replay.redo_step(lead, session, rank, step)
        for part in parts:
            table = self._tables[part.table]
            steps = table.steps
            if part.clock != steps.clock or steps.lead is not lead:
                raise ValueError(f"step {part.clock} follows {steps.clock} steps")
            if not part.is_skipped:
                self._steps.apply(part, table.store, steps.dim, steps.clock - steps.skipped)
            lead.count_table(steps, part.is_skipped, part.stamp)

    def _redo_note(self, note: notes.AnyNote, data: bytes) -> None:
        match note:
            case notes.Created():
                self._serve(note, self._empty(TableState(note.name, note.settings, 0)))
            case notes.Happened():
                table, event = self._tables[note.table], msgspec.convert(note.event, Event)
                _replay.redo(table.steps, event, self._catalog.steps_of)
                table.send_ready_replies()
            case notes.UndoPart():
                table = self._tables[note.table]
                restore_undo(native_store(table), Part(Layout.of(table.settings), data))
            case notes.Frozen():
                _repairs.freeze(map(self._catalog.named, note.tables), note.epoch)
            case notes.Settled():
                _repairs.settle(self._catalog, note.settle)
            case notes.Assigned():
                assign_rows(self._tables[note.table], data, note, self._catalog.journal)
                self._catalog.applied.add(note.request)
            case notes.Deleted():
                delete_rows(self._tables[note.table], data, note, self._catalog.journal)
                self._catalog.applied.add(note.request)
            case notes.Dropped():
                self._catalog.drop(dropped := self._tables.pop(note.table))
                native_store(dropped).discard()
            case notes.LoadBegan():
                staged = list(map(self._empty, note.begin.tables))
                self._loads[note.load] = note.begin, staged
            case notes.LoadPart():
                loaded = self._loads[note.load][1][note.position]
                restore(loaded.store, Part(Layout.of(loaded.settings), data))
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

    def _empty(self, state: TableState) -> StoredTable:
        settings = TableSettings.from_json(state.settings)
        store = self._storage.open(state.name, settings, state.clock, state.skipped)
        return StoredTable(state.name, settings, state.clock, store, state.skipped)

    def _serve(self, created: notes.Created, stored: StoredTable) -> ServedTable:
        if self._catalog.has(created.name):
            raise ValueError(f"table {created.name!r} is created twice")
        self._tables[created.table] = self._catalog.reopen(created, stored.settings, stored.store)
        return self._tables[created.table]
