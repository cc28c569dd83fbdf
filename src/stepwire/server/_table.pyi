from collections.abc import Callable

from stepwire.coordinator._seats import SeatedSteps
from stepwire.coordinator._steps import Workspace
from stepwire.store._native import NativeStore
from stepwire.store._settings import TableSettings

class ServedTable:
    id: int
    settings: TableSettings
    group: str
    store: NativeStore
    steps: SeatedSteps
    def __init__(
        self,
        id: int,
        name: str,
        settings: TableSettings,
        group: str,
        store: NativeStore,
        workspace: Workspace,
    ) -> None: ...
    def settle(self) -> None: ...
    def watch(self, callback: Callable[[], object]) -> None: ...
