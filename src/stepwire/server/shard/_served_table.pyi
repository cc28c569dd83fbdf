from collections.abc import Callable

from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._snapshot import ChangedKeys
from stepwire.coordinator._opens import Opens
from stepwire.coordinator._steps import Steps
from stepwire.server.shard._stopwatch import Stopwatch
from stepwire.store._capabilities import Capability
from stepwire.store._settings import TableSettings
from stepwire.store._store import Store
from stepwire.wire._messages import Lineage, Note, Report

TABLE_POSITION_BITS: int

class ServedTable:
    id: int
    steps: Steps
    store: Store
    settings: TableSettings
    group: str
    lineage: Lineage
    shown_lineage: Lineage
    is_doubted: bool
    saved_clock: int
    note: Note
    opens: Opens
    stopwatch: Stopwatch
    changed_since: dict[str, ChangedKeys]
    waiting_opens: dict[Callable[[], object], None]
    def __init__(
        self, id: int, steps: Steps, settings: TableSettings, capabilities: Capability
    ) -> None: ...
    def serve(self, store: Store, table: LiveTable, group: str, is_copy: bool) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def lead(self) -> ServedTable: ...
    @property
    def is_waiting(self) -> bool: ...
    def describe(self) -> LiveTable: ...
    def report(self) -> Report: ...
    def release_undo(self) -> None: ...

class TablesById:
    by_position: list[ServedTable | None]
    def get(self, id: int) -> ServedTable | None: ...
