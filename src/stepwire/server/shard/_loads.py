"""The plans of a load: tables are staged beside those that are served, and then take their place.

Recovery and followers install their tables by the same three changes. An `Installer` makes them.
"""

from functools import partial

from msgspec.structs import replace

from stepwire.checkpoint._columns import catch_up, restore
from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._part import Layout, Part
from stepwire.coordinator._events import Failed, Replaced
from stepwire.log._changes import LoadBegan, LoadEnded, LoadPart
from stepwire.server.shard._catalog import Catalog, StagedLoad
from stepwire.server.shard._plan import Plan, Write, just
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._table_changes import after_event
from stepwire.store._capabilities import Capability
from stepwire.store._settings import DEFAULT_OPTIMIZER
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
                if failure.code == "out_of_memory" and is_beside_old_rows:
                    failure.message += ". A load with discard_old needs no room for the old rows"
                raise
            return lambda: None
        return partial(contents.append, part)

    staged = catalog.loads[change.load]
    contents = staged.contents[change.position]
    is_beside_old_rows = bool(catalog.by_name) and not (catalog.is_copy or staged.discarded)
    layout = Layout.of(staged.request.tables[change.position].settings)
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
            elif (lead := table.lead).steps.session:
                lead.steps.take(LOADED)
                lead.stopwatch.cancel()
                affected += after_event(catalog, lead)
            if isinstance(contents, Store):
                earlier = table.store
                table.serve(contents, loaded.settings, request.group, loaded.load or change.load)
                if earlier is not None:
                    earlier.discard()
            else:
                _catch_up(catalog, table, loaded, contents)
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


def _catch_up(catalog: Catalog, table: ServedTable, loaded: LiveTable, parts: list[Part]) -> None:
    try:
        catch_up(table.store, loaded.clock - loaded.skipped, parts)
    except BaseException:
        catalog.remove(table)  # The table may have part of a step.
        table.store.discard()
        raise
    table.steps.take(Replaced(loaded.clock, loaded.skipped))


def check_settings(catalog: Catalog, tables: list[LiveTable]) -> None:
    """Clients' handles outlive a load, so it cannot change what a table is."""
    for loaded in tables:
        table = catalog.by_name.get(loaded.name)
        if table is None or table.settings == loaded.settings:
            continue
        if differences := table.settings.differences(loaded.settings):
            raise error(
                Code.CONFIG_MISMATCH,
                f"table {loaded.name!r} exists with {'; '.join(differences)} as in the checkpoint, "
                "so nothing was loaded; create it as it was saved, or leave that to the load",
            )
