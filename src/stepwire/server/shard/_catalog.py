"""The tables of one server, and which shard of them it holds."""

import logging
import secrets
from collections.abc import Callable, Set

import msgspec

from stepwire.checkpoint._tables import StoredTable
from stepwire.coordinator._replay import finish_recovery
from stepwire.coordinator._steps import Steps, Workspace
from stepwire.log._notes import Created, Dropped
from stepwire.server.net._dispatch import TABLE_POSITION_BITS
from stepwire.server.shard._applied import AppliedRequests
from stepwire.server.shard._journal import Journal
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._settings import TableSettings
from stepwire.store._store import Storage, Store
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import TableRequest
from stepwire.wire._stats_messages import Following

log = logging.getLogger("stepwire")


class Catalog:
    def __init__(self, workspace: Workspace, storage: Storage, tables_max: int) -> None:
        self.storage = storage
        self.by_position: list[ServedTable | None] = []  # The low bits of an id index it.
        self._vacant: set[int] = set()
        self.being_loaded: set[str] = set()  # Opens of these wait.
        self.after_load_or_drop: Callable[[], object] = lambda: None
        self.on_change: Callable[[], object] = lambda: (
            None
        )  # A table has come, gone or been loaded.
        self.is_copy = False  # It has another server's tables, or a checkpoint's, for any group.
        self.lag: Callable[[], Following] | None = None
        self.journal = Journal()
        self.applied = AppliedRequests()
        self._by_name: dict[str, ServedTable] = {}
        self._workspace, self._tables_max = workspace, tables_max
        self._place: tuple[int, int] | None = None  # Fixed while there is a table.

    @property
    def tables(self) -> list[ServedTable]:
        return list(self._by_name.values())

    @property
    def place(self) -> tuple[int, int]:
        """Which shard this is, and of how many."""
        return self._place or (0, 1)

    def end_recovery(self, journal: Journal) -> None:
        """From now on changes are recorded. A live raw session fails, as its chunks were lost."""
        self.journal = journal
        for table in self.tables:
            table.record_in(journal)
            finish_recovery(table.steps)
            table.release_undo()
            table.send_ready_replies()

    def describe(self, table: ServedTable) -> Created:
        settings = table.settings.to_json()
        return Created(table.id, table.steps.name, settings, table.group, *self.place)

    def find(self, request: TableRequest) -> ServedTable:
        """The table that is asked for, created if the request has settings."""
        self.check_place(request.shard, request.shards)
        wanted = None if request.settings is None else read_settings(request.settings)
        table = self._by_name.get(request.name)
        if table is None:
            if wanted is None:
                raise error(
                    Code.UNKNOWN_TABLE,
                    f"there is no table {request.name!r}; give its dim to create it",
                )
            self.check_room({request.name})
            table = self._create(request, wanted, self.storage.open(request.name, wanted))
            self.journal.record(self.describe(table))
            log.info("created table %r, of dim %d", request.name, wanted.dim)
            return table
        self.check_group(table, request.group)
        if wanted is not None and (differences := table.settings.differences(wanted)):
            raise error(
                Code.CONFIG_MISMATCH,
                f"table {request.name!r} exists with {'; '.join(differences)}. Give its name "
                "alone to use it as it is, or choose another name",
            )
        return table

    def replace(
        self, loaded: StoredTable, shard: int, shards: int, group: str, load: int, new_id: int = 0
    ) -> tuple[ServedTable, Store | None]:
        """Serves a loaded table, under the id that it has if any. Also gives the old store."""
        table, old = self._by_name.get(loaded.name), None
        if table is None:
            request = TableRequest(loaded.name, shard, shards, group)
            table = self._create(request, loaded.settings, loaded.store, new_id)
        else:
            old = table.store
            table.replace(loaded.settings, group, loaded.store)
        table.load = load
        self.on_change()
        return table, old

    def reopen(self, created: Created, settings: TableSettings, store: Store) -> ServedTable:
        """Serves a table of an earlier server, as describe() gave it there."""
        request = TableRequest(created.name, created.shard, created.shards, created.group)
        return self._create(request, settings, store, created.table)

    def has(self, name: str) -> bool:
        return name in self._by_name

    def named(self, name: str) -> ServedTable:
        return self._by_name[name]

    def steps_of(self, name: str) -> Steps:
        return self._by_name[name].steps

    def is_vacant(self, table_id: int) -> bool:
        """Whether a table could be created with this id."""
        position = table_id % (1 << TABLE_POSITION_BITS)
        return position >= len(self.by_position) or self.by_position[position] is None

    def with_id(self, table_id: int) -> ServedTable | None:
        position = table_id % (1 << TABLE_POSITION_BITS)
        table = self.by_position[position] if position < len(self.by_position) else None
        return table if table is not None and table.id == table_id else None

    def drop(self, table: ServedTable) -> None:
        """Frees its name and position. The caller frees its rows."""
        self.journal.record(Dropped(table.id))
        position = table.id % (1 << TABLE_POSITION_BITS)
        self.by_position[position] = None
        self._vacant.add(position)
        del self._by_name[table.steps.name]
        if not self._by_name:
            self._place = None
        table.drop()
        self.on_change()

    def stop_loading(self, names: Set[str]) -> None:
        self.being_loaded -= names
        for name in names & self._by_name.keys():
            self._by_name[name].wake_watchers()
        self.after_load_or_drop()

    def close(self) -> None:
        self.by_position.clear()
        while self._by_name:
            _, table = self._by_name.popitem()
            try:
                table.store.close()
            except Exception:
                log.exception("the store failed to close table %r", table.steps.name)

    def check_place(self, shard: int, shards: int) -> None:
        if shard >= shards:
            raise error(Code.BAD_REQUEST, f"there is no shard {shard} of {shards}")
        if self._place is not None and self._place != (shard, shards):
            raise error(
                Code.SHARD_MISMATCH,
                f"this server holds shard {self._place[0]} of {self._place[1]}, but the client has "
                f"it as shard {shard} of {shards}; give every client the same URLs in the same "
                "order",
            )

    def check_group(self, table: ServedTable, group: str) -> None:
        if table.group != group and not self.is_copy:
            raise error(
                Code.STATE_LOST,
                f"table {table.steps.name!r} was created on other servers than this client's: one "
                "has been restarted, or the list of URLs has changed, so some of its rows are "
                "missing",
            )

    def check_room(self, names: Set[str]) -> None:
        new = sum(name not in self._by_name for name in names)
        if new and (count := len(self._by_name) + new) > self._tables_max:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"this would make {count:,} tables, and the server's limit tables is "
                f"{self._tables_max:,}; drop one, share one between features, or use another "
                "server",
            )

    def check_settings(self, name: str, saved: TableSettings) -> None:
        """Clients' handles outlive a load, so it cannot change what the table is."""
        table = self._by_name.get(name)
        if table is not None and (differences := table.settings.differences(saved)):
            raise error(
                Code.CONFIG_MISMATCH,
                f"table {name!r} exists with {'; '.join(differences)} as in the checkpoint, so "
                "nothing was loaded; create it as it was saved, or leave that to the load",
            )

    def check_replaceable(self, name: str, saved: TableSettings) -> None:
        self.check_settings(name, saved)
        if name in self.being_loaded:
            raise error(
                Code.TABLE_IN_USE, f"another client is loading table {name!r}; let one rank load"
            )
        if name in self._by_name and self.steps_of(name).lead.has_connected_rank():
            raise error(
                Code.TABLE_IN_USE,
                f"a rank has a session on table {name!r}, so nothing was loaded; load before the "
                "ranks open their sessions, or end it with table.abort()",
            )

    def check_droppable(self, table: ServedTable) -> None:
        name = table.steps.name
        if name in self.being_loaded:
            raise error(
                Code.TABLE_IN_USE, f"a client is loading table {name!r}; drop it once that is done"
            )
        # Even with no rank connected: after a restart, they are all on their way back.
        if table.lead.steps.session:
            raise error(
                Code.TABLE_IN_USE,
                f"table {name!r} has a session; close it, or end it with table.abort() or "
                "`stepwire abort`, and then drop the table",
            )

    def _take_position(self, table_id: int) -> int:
        """That of a recovered id, or for 0 any that is free."""
        if not table_id and self._vacant:
            return self._vacant.pop()
        position = table_id % (1 << TABLE_POSITION_BITS) if table_id else len(self.by_position)
        while len(self.by_position) <= position:
            self._vacant.add(len(self.by_position))
            self.by_position.append(None)
        self._vacant.remove(position)
        return position

    def _create(
        self, request: TableRequest, settings: TableSettings, store: Store, table_id: int = 0
    ) -> ServedTable:
        position = self._take_position(table_id)
        random_part = 1 + secrets.randbits(62 - TABLE_POSITION_BITS)
        table = ServedTable(
            table_id or random_part << TABLE_POSITION_BITS | position,
            request.name,
            settings,
            request.group,
            store,
            self._workspace,
            is_alone=request.shards == 1,
        )
        table.record_in(self.journal)
        self.by_position[position] = table
        self._by_name[request.name] = table
        self._place = request.shard, request.shards
        self.on_change()
        return table


def read_settings(fields: dict[str, object]) -> TableSettings:
    try:
        return TableSettings.from_json(fields)
    except msgspec.ValidationError as cause:
        raise error(Code.BAD_REQUEST, f"the table's settings are not valid: {cause}") from None
