"""The parts of a server that its loop owns, joined together, with no thread or listener."""

from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path

from stepwire.coordinator._steps import Workspace
from stepwire.server._catalog import Catalog
from stepwire.server._contents import Contents
from stepwire.server._control import Control
from stepwire.server._dispatch import Dispatcher
from stepwire.server._durability import Durability
from stepwire.server._handlers import Handler, Handlers
from stepwire.server._holds import Holds
from stepwire.server._limits import Limits
from stepwire.server._loop import Loop
from stepwire.server._transfer import Surroundings
from stepwire.server._transfers import Transfers
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from stepwire.store._store import Store
from stepwire.wire._errors import StepwireError


class Core:
    """`workers` read whole tables, and `filers` read and write checkpoints.

    `storage` is the native one, or the function that opens a table in a plug-in store. If there is
    a `durability`, the caller opens it before serve(), and closes it once the workers have ended.
    """

    def __init__(
        self,
        storage: NativeStorage | Callable[[str, TableSettings], Store],
        limits: Limits,
        *,
        workers: Executor,
        filers: Executor,
        handlers: dict[str, Handler],
        data_dir: Path | None,
        fsync: bool = False,
        max_memory: int | None = None,
    ) -> None:
        native = storage if isinstance(storage, NativeStorage) else None
        open_store = storage.open if isinstance(storage, NativeStorage) else storage
        workspace = Workspace(limits.held_bytes)
        self.catalog = catalog = Catalog(workspace, open_store, limits.tables, max_memory)
        self.loop = loop = Loop(workspace, limits)
        self.holds = Holds(loop, workers, limits.backlog_bytes)
        self.handlers = Handlers(handlers, loop, limits)
        around = Surroundings(catalog, self.holds, loop, filers, native, data_dir)
        contents = Contents(loop, self.holds, catalog.journal)
        self.control = Control(catalog, contents, self.handlers, Transfers(around, limits))
        self.dispatcher = Dispatcher(catalog.by_position, self.control.handle, limits.frame_bytes)
        self.durability = None
        if data_dir is not None:
            self.durability = Durability(around, data_dir, fsync, limits.log_bytes)

    def serve(self) -> StepwireError | None:
        """Runs the loop until it is stopped, and frees the tables. Returns the log's failure."""
        self.loop.run(self.dispatcher, self.control.dropped)
        if self.durability is not None:
            self.durability.stop()
        self.catalog.close()
        return self.durability.failure if self.durability else None
