"""One server's tables, and reading its share of a checkpoint back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stepwire.checkpoint._columns import restore
from stepwire.checkpoint._manifest import Manifest
from stepwire.checkpoint._share import open_whole_share, read_ahead
from stepwire.store._native import NativeStore
from stepwire.store._settings import TableSettings

OpenStore = Callable[[str, TableSettings, int, int], NativeStore]
"""Gives an empty store at a clock and a count of skips, as `NativeStorage.open` does."""


@dataclass(frozen=True)
class StoredTable:
    name: str
    settings: TableSettings
    clock: int
    store: NativeStore
    skipped: int = 0


def read_share(directory: Path, open_store: OpenStore) -> tuple[Manifest, list[StoredTable]]:
    """It checks every part. It is for the thread that owns the stores' budget."""
    share, tables = open_whole_share(directory), []
    for entry in share.manifest.tables:
        store = open_store(entry.name, entry.settings, entry.clock, entry.skipped)
        for part in read_ahead(share.files(entry)):
            restore(store, part)
        tables.append(StoredTable(entry.name, entry.settings, entry.clock, store, entry.skipped))
    return share.manifest, tables
