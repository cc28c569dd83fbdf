"""The plans of a load: tables are staged beside those that are served, and then take their place.

Recovery and followers install their tables by the same three changes. An `Installer` makes them.
"""

from functools import partial

from msgspec.structs import replace

from stepwire.checkpoint._columns import catch_up, restore
from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._part import Layout, Part
from stepwire.coordinator._events import Failed
from stepwire.log._changes import LoadBegan, LoadEnded, LoadPart
from stepwire.server.shard._catalog import Catalog, StagedLoad
from stepwire.server.shard._plan import Plan, Write, just
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._table_changes import end_session, model_of
from stepwire.store._capabilities import Capability
from stepwire.store._settings import DEFAULT_OPTIMIZER, TableSettings
from stepwire.store._store import Store
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

LOADED = Failed(Code.SESSION_FAILED, "a checkpoint was loaded into the table")


def begin(catalog: Catalog, change: LoadBegan) -> Plan:
    def reserve() -> Write:
        staged = StagedLoad(change.begin, [_stage(catalog, each) for each in change.begin.tables])
        return lambda: catalog.loads.update({change.load: staged})

    catalog.storage.require(Capability.SNAPSHOT)
    if len({table.name for table in change.begin.tables}) < len(change.begin.tables):
        raise error(Code.BAD_REQUEST, "a load lists a table twice")
    return Plan(reserve)


def add_part(catalog: Catalog, change: LoadPart, data: bytes) -> Plan:
    def reserve() -> Write:
        # Only filling a store shows whether the part fits. Nobody sees that store, and after a
        # refusal its load can only be given up.
        if isinstance(contents, Store):
            try:
                restore(contents, part)
            except StepwireError as failure:
                if failure.code == "out_of_memory" and could_discard:
                    failure.message += ". A load with discard_old needs no room for the old rows"
                elif failure.code == "out_of_memory" and table.alters and not catalog.is_copy:
                    failure.message += ". An alter needs room for the table beside its old rows"
                raise
            return lambda: None
        return partial(contents.append, part)

    staged = catalog.loads[change.load]
    contents = staged.contents[change.position]
    table = staged.request.tables[change.position]
    could_discard = catalog.by_name and not (catalog.is_copy or staged.discarded or table.alters)
    layout = Layout.of(table.settings)
    part = Part(layout.for_weights() if catalog.is_copy else layout, data)
    return Plan(reserve)


def end(catalog: Catalog, change: LoadEnded) -> Plan:
    def give_up() -> list[ServedTable]:
        for contents in catalog.loads.pop(change.load).contents:
            if isinstance(contents, Store):
                contents.discard()
        return awaited

    def swap(ids: list[int]) -> list[ServedTable]:
        affected, staged = [], catalog.loads[change.load].contents
        for position, (table_id, loaded) in enumerate(zip(ids, request.tables, strict=True)):
            # If a delta fails, giving the load up must discard only what is still staged.
            contents, staged[position] = staged[position], []
            if (table := catalog.by_name.get(loaded.name)) is None:
                table = catalog.add(table_id, loaded.name, loaded.settings, request)
            affected += end_session(catalog, table, LOADED)
            earlier = table.store
            store = (
                contents if isinstance(contents, Store) else _caught_up(catalog, loaded, contents)
            )
            loaded.model = model_of(loaded.model, request.group, loaded.name)
            if not loaded.alters:  # The table is not being altered, so these rows are on a disk.
                loaded.load, table.saved_clock = loaded.load or change.load, loaded.clock
            table.serve(store, loaded, request.group, catalog.is_copy)
            table.note = request.note or table.note
            catalog.dropped_models.pop(loaded.model, None)
            if earlier not in (None, store):
                earlier.discard()
        del catalog.loads[change.load]
        return [*affected, *awaited]

    request = catalog.loads[change.load].request
    old = [catalog.by_name[table.name] for table in request.tables if table.name in catalog.by_name]
    awaited = [*old, *catalog.loads[change.load].discarded.values()]  # Opens may wait for these.
    if change.tables is None:
        return just(give_up)
    catalog.check_place(request.shard, request.shards)
    check_settings(catalog, request.tables)
    for table_id, table in zip(change.tables, request.tables, strict=True):
        served = catalog.by_name.get(table.name)
        fits = served.id == table_id if served else catalog.is_vacant(table_id) and not table.delta
        if not fits:
            raise ValueError(f"table {table.name!r} cannot be loaded with the id {table_id}")
    return just(partial(swap, change.tables), old)


def _stage(catalog: Catalog, table: LiveTable) -> Store | list[Part]:
    if table.delta:
        return []
    settings = table.settings
    if catalog.is_copy:  # A copy has weights alone.
        settings = replace(settings, optimizer=DEFAULT_OPTIMIZER, admission=None)
    return catalog.storage.open(table.name, settings, table.clock, table.skipped)


def _caught_up(catalog: Catalog, loaded: LiveTable, parts: list[Part]) -> Store:
    """The follower has checked that the delta fits, so only the system can refuse the memory."""
    table = catalog.by_name[loaded.name]
    try:
        catch_up(table.store, loaded.clock - loaded.skipped, parts)
    except BaseException:
        catalog.remove(table)  # The table may have part of a step.
        table.store.discard()
        raise
    return table.store


def has_same_layout(one: TableSettings, other: TableSettings) -> bool:
    """Whether a handle that was made for one of the settings routes its keys and rows for both."""
    return (one.dim, one.partition, one.shape) == (other.dim, other.partition, other.shape)


def check_settings(catalog: Catalog, tables: list[LiveTable]) -> None:
    """A load must not change the settings that a program has asked for. Only an alter may."""
    for loaded in tables:
        table = catalog.by_name.get(loaded.name)
        if table is None or table.settings == loaded.settings:
            continue
        if not has_same_layout(table.settings, loaded.settings):
            advice = "drop it first"
        elif not (catalog.is_copy or loaded.alters):
            advice = "drop it first, or give it those settings with table.alter()"
        else:
            continue
        if differences := table.settings.differences(loaded.settings):
            raise error(
                Code.CONFIG_MISMATCH,
                f"table {loaded.name!r} exists with {'; '.join(differences)} as in the checkpoint, "
                f"so nothing was loaded; {advice}",
            )
