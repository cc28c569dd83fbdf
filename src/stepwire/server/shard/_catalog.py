"""All of a shard's state. Anyone may read it, and only the plans of `Shard.apply` change it.

A table also has what ends with the process, and so is in no journal: its requests that wait, its
clients' connections, and the keys that have changed since a save.
"""

import itertools
import logging
import secrets
from collections import OrderedDict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from stepwire.checkpoint._part import Part
from stepwire.checkpoint._transfer_messages import Load, Place
from stepwire.coordinator._replay import summarize
from stepwire.coordinator._steps import Steps, StepSink, Workspace
from stepwire.log._changes import Carried, Created, RequestId
from stepwire.server.shard._served_table import TABLE_POSITION_BITS, ServedTable, TablesById
from stepwire.store._capabilities import Capability
from stepwire.store._settings import TableSettings
from stepwire.store._store import Storage, Store
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

log = logging.getLogger("stepwire")

# A request is only sent again within its timeout, as soon as its client has a new connection.
_APPLIED_REQUESTS_MAX = 1 << 16
# A follower that has been away for more drops than this stops following, and says so.
_DROPPED_MODELS_MAX = 1 << 14


@dataclass
class StagedLoad:
    request: Load
    contents: list[Store | list[Part]]
    """For each table, the store that is being filled, or a delta's parts."""
    discarded: dict[str, ServedTable] = field(default_factory=dict)
    """The tables that were dropped to make room. The swap brings their ids back."""

    def __post_init__(self) -> None:
        self.settings = {table.name: table.settings for table in self.request.tables}


class Catalog:
    """A catalog that `is_copy` has another server's weights, or a checkpoint's, for any group."""

    def __init__(
        self, storage: Storage, workspace: Workspace, sink: StepSink, is_copy: bool
    ) -> None:
        self.storage, self.is_copy = storage, is_copy
        self.by_id = TablesById()
        self.by_name: dict[str, ServedTable] = {}
        self.place = 0, 1
        """Which shard this is, and of how many. It is fixed while there is a table."""
        self.loads: dict[int, StagedLoad] = {}
        self.applied: OrderedDict[RequestId, None] = OrderedDict()
        """The latest assigns and deletes, oldest first, so that a repeat is not applied."""
        self.dropped_models: OrderedDict[int, None] = OrderedDict()
        """The ids of the models that users have dropped last, which followers may drop too."""
        self.sessions: dict[ServedTable, list[ServedTable]] = {}
        """The tables of each live session that has several, by its lead."""
        self._workspace, self._sink = workspace, sink
        self._vacated: list[int] = []  # Some of these positions may have been taken again.

    @property
    def tables(self) -> list[ServedTable]:
        return list(self.by_name.values())

    def with_id(self, table_id: int) -> ServedTable:
        if (table := self.by_id.get(table_id)) is not None:
            return table
        if not table_id:
            raise error(Code.BAD_REQUEST, "this operation needs a table in its frame")
        raise error(Code.STATE_LOST, self.why_gone())

    def why_gone(self) -> str:
        """The message for an id that is no table's, with advice that this server can follow."""
        if self.is_copy:
            return (
                "this read-only server no longer has this table: it has been dropped from its "
                "leader, or the server has other tables since it was restarted. Ask for the table "
                "again with client.table()"
            )
        if Capability.SNAPSHOT in self.storage.capabilities:
            return (
                "the server no longer has this table: it has been dropped, as by the distribute() "
                "of another model with the same prefix; or a load with discard_old has yet to "
                "finish; or the server has been restarted without its rows. Start it on its "
                "--data-dir, or load a checkpoint or create the table, and then ask for it again "
                "with client.table()"
            )
        return (
            "the server has been restarted, and its plug-in store did not list this table. Call "
            "client.table() with its settings, and open a new session. For jobs to carry on by "
            "themselves, the store needs save_state and list_tables; see docs/guides/stores.md"
        )

    def as_created(self, table: ServedTable) -> Created:
        model = table.lineage.model
        return Created(table.id, table.name, table.settings, table.group, *self.place, model)

    def as_carried(self, table: ServedTable) -> Carried:
        lineage, events = table.lineage, summarize(table.steps.state())
        return Carried(
            self.as_created(table),
            lineage.load,
            events,
            lineage.alters,
            table.is_doubted,
            table.note,
        )

    def load_of(self, name: str) -> StagedLoad | None:
        return next((load for load in self.loads.values() if name in load.settings), None)

    @property
    def discarded(self) -> dict[int, ServedTable]:
        """The tables that loads have dropped and will bring back, by id."""
        return {each.id: each for load in self.loads.values() for each in load.discarded.values()}

    def is_vacant(self, table_id: int) -> bool:
        """Whether a table could be created with this id."""
        listed, position = self.by_id.by_position, _position_of(table_id)
        return position >= len(listed) or listed[position] is None

    def unused_ids(self, reserved: Set[int] = frozenset()) -> Iterator[int]:
        """Ids that new tables can have, beside each other and beside those that are reserved."""
        taken = set(map(_position_of, [*reserved, *self.discarded]))
        beyond = itertools.count(len(self.by_id.by_position))
        for position in itertools.chain(reversed(self._vacated), beyond):
            if position not in taken and self.is_vacant(position):
                taken.add(position)
                random_part = 1 + secrets.randbits(62 - TABLE_POSITION_BITS)
                yield random_part << TABLE_POSITION_BITS | position

    def check_place(self, shard: int, shards: int) -> None:
        if shard >= shards:
            raise error(Code.BAD_REQUEST, f"there is no shard {shard} of {shards}")
        if self.by_name and self.place != (shard, shards):
            raise error(
                Code.SHARD_MISMATCH,
                f"this server holds shard {self.place[0]} of {self.place[1]}, but the client has "
                f"it as shard {shard} of {shards}; give every client the same URLs in the same "
                f"order. If {next(iter(self.by_name))!r} and its other tables were created with "
                "the URLs in another order, client.drop() removes them",
            )

    def check_group(self, table: ServedTable, group: str) -> None:
        if table.group != group and not self.is_copy:
            raise error(
                Code.STATE_LOST,
                f"table {table.name!r} was created on other servers than this client's: one has "
                "been restarted, or the list of URLs has changed, so some of its rows are missing. "
                "Give the URLs that it had, load a checkpoint of it, or remove it with "
                f"client.drop({table.name!r})",
            )

    def check_room(self, names: Set[str], tables_max: int) -> None:
        new = sum(name not in self.by_name for name in names)
        if new and (count := len(self.by_name) + new) > tables_max:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"this would make {count:,} tables, and the server's limit tables is "
                f"{tables_max:,}; drop one, share one between features, or use another server",
            )

    def add(self, table_id: int, name: str, settings: TableSettings, place: Place) -> ServedTable:
        """The caller gives the table its store."""
        capabilities, listed = self.storage.capabilities, self.by_id.by_position
        if place.shards == 1:  # No other shard can lack a step.
            capabilities &= ~Capability.UNDO
        steps = Steps(name, settings.dim, self._workspace, self._sink)
        table, position = (
            ServedTable(table_id, steps, settings, capabilities),
            _position_of(table_id),
        )
        self._vacated += range(len(listed), position)
        listed += [None] * (position + 1 - len(listed))
        listed[position] = self.by_name[name] = table
        while self._vacated and not self.is_vacant(self._vacated[-1]):
            self._vacated.pop()
        self.place = place.shard, place.shards
        return table

    def remove(self, table: ServedTable) -> None:
        self.by_id.by_position[_position_of(table.id)] = None
        self._vacated.append(_position_of(table.id))
        del self.by_name[table.name]
        if not self.by_name:
            self.place = 0, 1

    def remember(self, request: RequestId | None) -> None:
        if request is not None:
            self.applied[request] = None
            if len(self.applied) > _APPLIED_REQUESTS_MAX:
                self.applied.popitem(last=False)

    def remember_drop(self, model: int) -> None:
        self.dropped_models[model] = None
        if len(self.dropped_models) > _DROPPED_MODELS_MAX:
            self.dropped_models.popitem(last=False)

    def close(self) -> None:
        self.by_id.by_position.clear()
        self.sessions.clear()
        self.loads.clear()
        while self.by_name:
            name, table = self.by_name.popitem()
            try:
                table.store.close()
            except Exception:
                log.exception("the store failed to close table %r", name)


def _position_of(table_id: int) -> int:
    return table_id % (1 << TABLE_POSITION_BITS)
