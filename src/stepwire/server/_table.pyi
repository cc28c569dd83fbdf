from collections.abc import Callable

from stepwire.coordinator._seats import SeatedSteps
from stepwire.coordinator._steps import Workspace
from stepwire.store._log_writer import LogWriter
from stepwire.store._settings import TableSettings
from stepwire.store._store import Store

class ServedTable:
    id: int
    settings: TableSettings
    group: str
    store: Store
    load: int
    steps: SeatedSteps
    def __init__(
        self,
        id: int,
        name: str,
        settings: TableSettings,
        group: str,
        store: Store,
        workspace: Workspace,
    ) -> None: ...
    @property
    def synchronous(self) -> bool: ...
    @property
    def has_connected_rank(self) -> bool: ...
    def replace(self, settings: TableSettings, group: str, store: Store) -> None: ...
    def wake_watchers(self) -> None: ...
    def log_to(self, writer: LogWriter) -> None: ...
    def settle(self) -> None: ...
    def finish_pulls(self) -> None: ...
    def watch(self, callback: Callable[[], object]) -> None: ...
