"""The parts of a server that its loop owns, joined together, with no thread or listener."""

import logging
from concurrent.futures import Executor
from pathlib import Path

from stepwire.server.following._replica import Replica
from stepwire.server.journal._saved_states import SavedStates
from stepwire.server.journal._write_ahead_log import WriteAheadLog
from stepwire.server.metrics._stats import take_stats
from stepwire.server.net._dispatch import Dispatcher
from stepwire.server.net._limits import Limits
from stepwire.server.net._loop import Loop
from stepwire.server.net._scheduler import Scheduler
from stepwire.server.net._scratch import Scratch
from stepwire.server.net._tasks import Tasks
from stepwire.server.requests._context import ServerContext
from stepwire.server.requests._handlers import Handler, Handlers
from stepwire.server.requests._operations import Operations
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._early_lookups import EarlyLookups
from stepwire.server.shard._shard import Shard
from stepwire.server.shard._write_barrier import WriteBarrier
from stepwire.server.snapshots._pre_images import PreImageBound
from stepwire.store._capabilities import Capability
from stepwire.store._store import Storage
from stepwire.wire._errors import StepwireError
from stepwire.wire._stats_messages import Stats

log = logging.getLogger("stepwire")


class Core:
    """Each part is built from those before it. `workers` read and write files, and make digests.

    If there is a `durability`, the caller opens it before serve(), and closes it once the workers
    have ended. With `read_only`, which says why, the tables are a copy that `replica` fills.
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
        accept_loss: bool = False,
        read_only: str | None = None,
        leader: str | None = None,
    ) -> None:
        self.scheduler = scheduler = Scheduler()
        self.tasks, scratch = Tasks(scheduler, workers), Scratch(storage, limits.held_bytes)
        self.shard = shard = Shard(storage, scratch.workspace, is_copy=read_only is not None)
        self.barrier = WriteBarrier(shard, limits.backlog_bytes)
        self._pre_images = pre_images = PreImageBound(storage, self.barrier, scheduler, self.tasks)
        self.replica, self._leader = Replica(shard), leader

        self.durability: WriteAheadLog | SavedStates | None = None
        log_writer = None
        if data_dir is not None:
            journal = WriteAheadLog(
                shard, scheduler, pre_images, data_dir, fsync, limits.log_bytes, accept_loss
            )
            self.durability, log_writer = journal, journal.writer if fsync else None
        elif Capability.SAVE_STATE in storage.capabilities:
            self.durability = SavedStates(shard, scheduler.halt)

        self.handlers = Handlers(handlers, scheduler, limits)
        context = ServerContext(
            shard,
            self.barrier,
            pre_images,
            scheduler,
            self.tasks,
            limits,
            data_dir,
            lambda: self.replica.stopped,
            lambda channel: self.loop.has_channel(channel),
        )
        self._operations = Operations(context, self.handlers, self.stats)
        self.loop = Loop(
            scheduler,
            Dispatcher(self._operations.by_op, scratch, limits.frame_bytes),
            limits,
            idle_work=EarlyLookups(scratch.workspace),
            on_drop=self._operations.dropped,
            on_attention=self._attend,
            log_writer=log_writer,
            read_only=read_only,
        )

    def serve(self, unsaved_level: int = logging.WARNING) -> StepwireError | None:
        """Runs the loop until it is stopped, and frees the tables. Returns what halted it.

        Steps that end with the tables are logged at `unsaved_level`.
        """
        self._operations.sessions.await_recovered_ranks()
        if isinstance(self.durability, WriteAheadLog):
            self.tasks.start(self.durability.keep_syncing())
        self.loop.run()
        if self.durability is not None:
            self.durability.stop()
        self.tasks.finish()
        if self.durability is None:
            _log_unsaved(self.shard.catalog, unsaved_level)
        self.shard.catalog.close()
        return self.durability.failure if self.durability else None

    def stats(self) -> Stats:
        following = None if self._leader is None else self.replica.lag(self._leader)
        return take_stats(self.shard.catalog, following)

    def _attend(self) -> None:
        """A step has changed a table that a follower waits for, or has left many pre-images."""
        self.shard.changed.emit()
        self._pre_images.review()


def _log_unsaved(catalog: Catalog, level: int) -> None:
    # A copy has lost nothing, and a plug-in store may keep its rows.
    if catalog.is_copy or Capability.SNAPSHOT not in catalog.storage.capabilities:
        return
    steps = {table.name: table.steps.clock - table.saved_clock for table in catalog.tables}
    if unsaved := [name for name, count in steps.items() if count > 0]:
        worst = max(unsaved, key=steps.__getitem__)
        log.log(
            level,
            "stopping with %s that no save has, in table %r%s; to keep a table, call client.save() "
            "or start the server with --data-dir",
            "1 step" if steps[worst] == 1 else f"{steps[worst]:,} steps",
            worst,
            f", and up to as many in {len(unsaved) - 1} more" if unsaved[1:] else "",
        )
