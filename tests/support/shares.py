"""Reads and writes native stores whole, with no server."""

from typing import NamedTuple

from stepwire.checkpoint._columns import restore
from stepwire.checkpoint._draft import Draft
from stepwire.checkpoint._manifest import Manifest, TableEntry, new_id
from stepwire.checkpoint._share import open_whole_share, read_ahead
from stepwire.checkpoint._snapshot import Snapshot
from stepwire.store._native import NativeStorage


class StoredTable(NamedTuple):
    name: str
    settings: object
    clock: int
    store: object


def read_share(directory):
    share, tables = open_whole_share(directory), []
    for entry in share.manifest.tables:
        store = NativeStorage(None).open(entry.name, entry.settings, entry.clock, entry.skipped)
        for part in read_ahead(share.files(entry)):
            restore(store, part)
        tables.append(StoredTable(entry.name, entry.settings, entry.clock, store))
    return share.manifest, tables


def parts_of(store):
    return rest_of(Snapshot(store))


def rest_of(snapshot):
    parts = []
    while not snapshot.is_finished:
        parts.append(snapshot.read())
    return list(filter(None, parts))


def write_share(directory, tables, shard=0, shards=1):
    manifest = Manifest(new_id(), [], shard, shards)
    with Draft(directory, manifest.id) as draft:
        for table in tables:
            entry = TableEntry(table.name, table.settings, table.clock, table.store.rows, model=1)
            manifest.tables.append(entry)
            for part in parts_of(table.store):
                draft.add(entry, part)
        draft.seal(manifest)
        draft.publish()
