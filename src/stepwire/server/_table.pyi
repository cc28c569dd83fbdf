from collections.abc import Callable

from stepwire.coordinator._seats import SeatedSteps
from stepwire.coordinator._steps import Workspace
from stepwire.store._settings import TableSettings
from stepwire.store._store import Store

class ServedTable:
    id: int
    settings: TableSettings
    group: str
    store: Store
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
    def settle(self) -> None: ...
    def finish_pulls(self) -> None: ...
    def watch(self, callback: Callable[[], object]) -> None: ...
