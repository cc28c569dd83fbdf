"""The parts of a server that its loop owns, joined together, with no thread or listener."""

from concurrent.futures import Executor
from pathlib import Path

from stepwire.server.journal._saved_states import SavedStates
from stepwire.server.journal._write_ahead_log import WriteAheadLog
from stepwire.server.net._dispatch import Dispatcher
from stepwire.server.net._limits import Limits
from stepwire.server.net._loop import Loop
from stepwire.server.net._tasks import Tasks
from stepwire.server.requests._handlers import Handler, Handlers
from stepwire.server.requests._operations import Control
from stepwire.server.requests._repair_requests import Repairs
from stepwire.server.requests._row_requests import Contents
from stepwire.server.requests._served_transfer import ServerContext
from stepwire.server.requests._session_requests import Sessions
from stepwire.server.requests._transfer_requests import Transfers
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._scratch import Scratch
from stepwire.server.shard._write_barrier import WriteBarrier
from stepwire.server.snapshots._reader import Snapshots
from stepwire.store._native import NativeStorage
from stepwire.store._store import PluginStorage, Storage
from stepwire.wire._errors import StepwireError


class Core:
    """`workers` read and write files, and work out digests.

    If there is a `durability`, the caller opens it before serve(), and closes it once the workers
    have ended.
    """

    def __init__(
        self,
        storage: Storage,
        limits: Limits,
        *,
        workers: Executor,
        handlers: dict[str, Handler],
        data_dir: Path | None,
        fsync: bool = False,
    ) -> None:
        native = storage if isinstance(storage, NativeStorage) else None
        scratch = Scratch(storage, limits.held_bytes)
        self.catalog = catalog = Catalog(scratch.workspace, storage, limits.tables)
        self.loop = loop = Loop(scratch, limits)
        self.barrier, self.tasks = WriteBarrier(limits.backlog_bytes), Tasks(loop, workers)
        self.handlers = Handlers(handlers, loop, limits)
        self.snapshots = snapshots = Snapshots(
            loop, self.tasks, self.barrier, native or NativeStorage(None)
        )
        loop.on_news, catalog.on_change = snapshots.hear_news, snapshots.wake_listeners
        context = ServerContext(
            catalog, self.barrier, loop, self.tasks, snapshots, native, data_dir
        )
        contents = Contents(context)
        self.sessions = Sessions(catalog, loop)
        repairs = Repairs(catalog, self.barrier)
        self.control = Control(
            catalog, contents, self.sessions, repairs, self.handlers, Transfers(context, limits)
        )
        self.dispatcher = Dispatcher(
            catalog.by_position,
            self.control.handle,
            scratch,
            limits.frame_bytes,
            _table_is_gone(storage),
        )
        self.durability: WriteAheadLog | SavedStates | None = None
        if data_dir is not None:
            self.durability = WriteAheadLog(context, data_dir, fsync, limits.log_bytes)
        elif isinstance(storage, PluginStorage) and "list_tables" in storage.offers:
            self.durability = SavedStates(catalog, storage, loop.halt)

    def serve(self) -> StepwireError | None:
        """Runs the loop until it is stopped, and frees the tables. Returns what halted it."""
        self.sessions.await_recovered_ranks()
        self.loop.run(self.dispatcher, self.control.dropped)
        if self.durability is not None:
            self.durability.stop()
        self.tasks.finish()
        self.catalog.close()
        return self.durability.failure if self.durability else None


def _table_is_gone(storage: Storage) -> str:
    """The message of `state_lost`, with advice that this kind of server can follow."""
    if not isinstance(storage, PluginStorage):
        return (
            "the server no longer has this table: it was dropped, or the server has been restarted "
            "without its rows. Start it on its --data-dir, load a checkpoint, or create the table "
            "again"
        )
    return (
        "the server has been restarted, and its plug-in store did not list this table. Call "
        "client.table() with its settings, and open a new session. For jobs to carry on by "
        "themselves, the store needs save_state and list_tables; see docs/guides/stores.md"
    )
