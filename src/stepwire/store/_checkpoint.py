"""Writes one server's tables as its share of a checkpoint, and reads them back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stepwire.store import _manifest
from stepwire.store._checkpoint_writer import Draft
from stepwire.store._dump import Dump, restore
from stepwire.store._manifest import Manifest, TableEntry
from stepwire.store._native import NativeStore
from stepwire.store._settings import TableSettings
from stepwire.store._share import open_whole_share, read_ahead

OpenStore = Callable[[str, TableSettings, int], NativeStore]
"""Gives an empty store at a clock, as `NativeStorage.open` does."""


@dataclass(frozen=True)
class StoredTable:
    name: str
    settings: TableSettings
    clock: int
    store: NativeStore


def write_share(
    directory: Path, tables: Sequence[StoredTable], shard: int = 0, shards: int = 1
) -> None:
    """Replaces the checkpoint at `directory`, lastingly and in one step.

    Any thread may call it, while nothing changes the tables.
    """
    manifest = Manifest(_manifest.new_id(), [], shard, shards)
    with Draft(directory, manifest.id) as draft:
        fill(draft, manifest, tables)
        draft.publish()


def fill(
    draft: Draft,
    manifest: Manifest,
    tables: Sequence[StoredTable],
    on_part: Callable[[int], object] = lambda rows: None,
) -> None:
    """Adds the tables to both, and seals the draft. `on_part` may raise, to give up."""
    for table in tables:
        entry = TableEntry(table.name, table.settings, table.clock, table.store.rows)
        manifest.tables.append(entry)
        for part in Dump(table.store):
            draft.add(entry, part)
            on_part(len(part.keys))
    draft.seal(manifest)


def read_share(directory: Path, open_store: OpenStore) -> tuple[Manifest, list[StoredTable]]:
    """The inverse of write_share(), checked. For the thread that owns the stores' budget."""
    share, tables = open_whole_share(directory), []
    for entry in share.manifest.tables:
        store = open_store(entry.name, entry.settings, entry.clock)
        for part in read_ahead(share.files(entry)):
            restore(store, part)
        tables.append(StoredTable(entry.name, entry.settings, entry.clock, store))
    return share.manifest, tables
