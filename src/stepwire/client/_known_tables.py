"""The tables that a client has met, for its calls that take a name and need no session."""

from collections.abc import Iterable, Mapping
from typing import Any

from stepwire.client._dense import attach_dense
from stepwire.client._dense_layout import DenseLayout, DenseNames, Rows
from stepwire.client.checkpoints._altering import find_table
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.client.rpc._route import Route
from stepwire.wire import _checks
from stepwire.wire._errors import StepwireError


class KnownTables:
    """Pulls tables by name, and remembers the way to those that it has read."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.forget()

    def forget(self) -> None:
        self._found: dict[str, RemoteTable] = {}
        # The tuple is replaced whole, so that threads need no lock.
        self._routed: tuple[dict[str, RemoteTable], Route | None, DenseNames]
        self._routed = {}, None, DenseNames({})

    def note(self, table: RemoteTable) -> None:
        if self._routed[0].get(table.name, table).ids != table.ids:  # The table is a new one.
            self.forget()
        self._found[table.name] = table

    def find(self, name: str, deadline: Deadline) -> RemoteTable:
        """Returns the table. One that the client has met needs no round trip."""
        if (table := self._found.get(name)) is None:
            self.note(table := find_table(self._cluster, name, None, deadline))
        return table

    def pull(self, keys: Mapping[str, Any], out: Mapping[str, Any] | None, initial: bool) -> Rows:
        if not isinstance(keys, Mapping):
            raise TypeError(f"keys must be a dict by table name, not {type(keys).__name__}")
        tables, route, dense = self._routed
        if not keys.keys() <= tables.keys():
            self._routed = tables, route, dense = self._with(tables, keys)
        if route is None:
            return {}
        call = route.pull(*dense.keys(keys, out), by_name=True, initial=initial)
        try:
            pulled: Any = self._cluster.finish(call, "a pull").rows
        except StepwireError as failure:
            # The name may now be another table's, or its table may have been loaded or altered.
            if failure.code in ("state_lost", "send_again"):
                self.forget()
            if failure.code == "send_again":
                return self.pull(keys, out, initial)
            raise
        return dense.rows(pulled, out)

    def _with(
        self, known: dict[str, RemoteTable], names: Iterable[str]
    ) -> tuple[dict[str, RemoteTable], Route, DenseNames]:
        cluster, tables, deadline = self._cluster, known.copy(), self._cluster.deadline()
        for name in names:
            if _checks.label("a table's name", name) not in tables:
                tables[name] = self.find(name, deadline)
                if tables[name].settings.shape is not None:
                    attach_dense(cluster, name)  # The creator may still be sending the values.
        layouts = {
            name: DenseLayout(table.settings.shape, table.settings.dim)
            for name, table in tables.items()
            if table.settings.shape is not None
        }
        return tables, Route(list(tables.values())), DenseNames(layouts)
