"""All of a shard's state as plain values, so that two shards can be compared."""

from stepwire.checkpoint._columns import undo_parts
from stepwire.coordinator._steps import Workspace
from stepwire.log._data_directory import DataDirectory
from stepwire.server.journal._recovery import recover
from stepwire.server.shard._shard import Shard
from stepwire.store._native import NativeStorage
from tests.support.shares import parts_of

# Every other attribute is compared, so a new one is too, until it is given a reason here.
_NO_STATE = {
    "storage": "what the stores share",
    "by_id": "an index of the tables",
    "_vacated": "a hint of where to look for a free position",
    "_workspace": "buffers",
    "_sink": "the way to the journal",
    "is_waiting": "chunks and parked replies, which clients send again",
    "opens": "the numbers of connections",
    "waiting_opens": "requests",
    "saved_clock": "a note for the log of a server that has no journal",
    "stopwatch": "metrics",
    "changed_since": "a cache, without which a delta compares rows",
}


def entries_of(parts):
    """By key: the weights, slots and last use of a row, the count and last use of a counter."""
    entries = {}
    for part in parts:
        for n, key in enumerate(part.keys.tolist()):
            columns = part.values[n], part.slots[n], part.touched[n : n + 1]
            entries[key] = tuple(each.tobytes() for each in columns)
        for n, key in enumerate(part.counter_keys.tolist()):
            entries[key] = int(part.counts[n]), part.counter_touched[n : n + 1].tobytes()
        entries |= dict.fromkeys(part.deleted.tolist())
    return entries


def _attributes(owner, names, **converters):
    found = {name: getattr(owner, name) for name in names if name not in _NO_STATE}
    return {
        name: converters.get(name, lambda same: same)(value)
        for name, value in found.items()
        if not callable(value)
    }


def _of_table(table):
    state = _attributes(
        table,
        [name for name in dir(table) if not name.startswith("_")],
        steps=lambda steps: steps.state(),
        store=lambda store: (store.rows, entries_of(parts_of(store))),
        lead=lambda lead: lead.id,
    )
    repair = table.steps.repair_state
    if repair.undo_session and not repair.undo_is_skip:
        state["undo record"] = entries_of(undo_parts(table.store))
    return state


def state_of(shard):
    return _attributes(
        shard.catalog,
        vars(shard.catalog),
        by_name=lambda tables: {name: _of_table(table) for name, table in tables.items()},
        loads=lambda loads: {
            load: (
                each.request,
                [entries_of(parts_of(store)) for store in each.contents],
                [table.id for table in each.discarded.values()],
            )
            for load, each in loads.items()
        },
        applied=list,
        dropped_models=list,
        sessions=lambda sessions: {
            lead.id: [table.id for table in tables] for lead, tables in sessions.items()
        },
    )


def rebuilt_from(path):
    """The state that the journal gives, before a restart ends what it has cut short."""
    shard = Shard(NativeStorage(None), Workspace(1 << 20))
    try:
        recover(DataDirectory(path), shard)
        return state_of(shard)
    finally:
        shard.catalog.close()


def differences(live, rebuilt, where="the shard"):
    if isinstance(live, dict) and isinstance(rebuilt, dict):
        for key in {**live, **rebuilt}:
            yield from differences(live.get(key, ...), rebuilt.get(key, ...), f"{where}[{key!r}]")
    elif live != rebuilt:
        yield f"{where} is {live}, and its journal has {rebuilt}"
