"""The tables of one server, and which shard of them it holds."""

import logging
import secrets
from collections.abc import Callable

import msgspec

from stepwire.coordinator._steps import Workspace
from stepwire.server._dispatch import TABLE_POSITION_BITS
from stepwire.server._table import ServedTable
from stepwire.store._settings import TableSettings
from stepwire.store._store import Store
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import TableRequest

log = logging.getLogger("stepwire")

_TABLES_MAX = 1 << 16


class Catalog:
    def __init__(
        self, workspace: Workspace, open_store: Callable[[str, TableSettings], Store]
    ) -> None:
        self.tables: list[ServedTable] = []
        self._by_name: dict[str, ServedTable] = {}
        self._workspace, self._open_store = workspace, open_store
        self._place: tuple[int, int] | None = None  # Fixed by the first table.

    def find(self, request: TableRequest) -> ServedTable:
        """The table that is asked for, created if the request has settings."""
        self._check_place(request)
        wanted = None if request.settings is None else _read_settings(request.settings)
        table = self._by_name.get(request.name)
        if table is None:
            if wanted is None:
                raise error(
                    Code.UNKNOWN_TABLE,
                    f"there is no table {request.name!r}; give its dim to create it",
                )
            return self._create(request, wanted)
        if table.group != request.group:
            raise error(
                Code.STATE_LOST,
                f"table {request.name!r} was created on other servers than this client's: one has "
                "been restarted, or the list of URLs has changed, so some of its rows are missing",
            )
        if wanted is not None and (differences := table.settings.differences(wanted)):
            raise error(
                Code.CONFIG_MISMATCH,
                f"table {request.name!r} exists with {'; '.join(differences)}. Give its name "
                "alone to use it as it is, or choose another name",
            )
        return table

    def close(self) -> None:
        self._by_name.clear()
        while self.tables:
            table = self.tables.pop()
            try:
                table.store.close()
            except Exception:
                log.exception("the store failed to close table %r", table.steps.name)

    def _check_place(self, request: TableRequest) -> None:
        if request.shard >= request.shards:
            raise error(Code.BAD_REQUEST, f"there is no shard {request.shard} of {request.shards}")
        if self._place is not None and self._place != (request.shard, request.shards):
            raise error(
                Code.SHARD_MISMATCH,
                f"this server holds shard {self._place[0]} of {self._place[1]}, but the client has "
                f"it as shard {request.shard} of {request.shards}; give every client the same URLs "
                "in the same order",
            )

    def _create(self, request: TableRequest, settings: TableSettings) -> ServedTable:
        if len(self.tables) == _TABLES_MAX:
            raise error(Code.LIMIT_EXCEEDED, f"a server holds at most {_TABLES_MAX:,} tables")
        random_part = 1 + secrets.randbits(62 - TABLE_POSITION_BITS)
        table = ServedTable(
            random_part << TABLE_POSITION_BITS | len(self.tables),
            request.name,
            settings,
            request.group,
            self._open_store(request.name, settings),
            self._workspace,
        )
        self.tables.append(table)
        self._by_name[request.name] = table
        self._place = request.shard, request.shards
        return table


def _read_settings(fields: dict[str, object]) -> TableSettings:
    try:
        return TableSettings.from_json(fields)
    except msgspec.ValidationError as cause:
        raise error(Code.BAD_REQUEST, f"the table's settings are not valid: {cause}") from None
