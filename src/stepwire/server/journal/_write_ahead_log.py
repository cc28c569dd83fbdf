"""Keeps a server's log: recovers from it, goes on with it, and compacts it as it grows."""

import contextlib
import logging
import os
import secrets
import time
from functools import partial
from pathlib import Path

from stepwire._disk import _files
from stepwire.checkpoint._columns import undo_parts
from stepwire.checkpoint._manifest import Manifest, new_id
from stepwire.log._changes import FORMAT, Start, Stopped, UndoPart
from stepwire.log._data_directory import DataDirectory
from stepwire.log._writer import LogWriter
from stepwire.server.journal import _losses
from stepwire.server.journal._open_logs import OpenLogs
from stepwire.server.journal._recovery import Recovered, recover
from stepwire.server.journal._step_journals import LogJournal
from stepwire.server.net._scheduler import Scheduler
from stepwire.server.shard._shard import Shard
from stepwire.server.snapshots._pre_images import PreImageBound
from stepwire.server.snapshots._reader import Reader
from stepwire.transports._forks import close_in_children
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import encode

log = logging.getLogger("stepwire")

# A compaction writes the tables once, so at this ratio it adds a quarter to what the log writes.
_LOG_TO_TABLES_RATIO = 4
_SYNC_EVERY_SECONDS = 1.0


class WriteAheadLog:
    """Call open() before the loop runs, and stop() after. In between, only the loop uses it.

    When an append or a sync fails the loop halts, with no further answer, and `failure` says why.
    """

    def __init__(
        self,
        shard: Shard,
        scheduler: Scheduler,
        pre_images: PreImageBound,
        path: Path,
        fsync: bool,
        log_bytes: int,
        accept_loss: bool,
    ) -> None:
        self.server = secrets.token_hex(16)
        """The identity that clients know the server by. open() gives back the earlier one."""
        self.failure: StepwireError | None = None
        self._shard, self._catalog, self._scheduler = shard, shard.catalog, scheduler
        self._pre_images, self._tasks = pre_images, pre_images.tasks
        self._directory, self._fsync, self._log_bytes = DataDirectory(path), fsync, log_bytes
        self._accept_loss, self._boot = accept_loss, None if fsync else _losses.boot_id()
        self.writer = LogWriter(partial(scheduler.post, self._compact_if_due), self._fail)
        self._generation = 0
        # The writer's size plus this number gives the bytes logged since the last compaction.
        self._uncounted_bytes = 0
        self._is_compacting = self._has_stopped = False
        self._logs, self._locked = OpenLogs(path), contextlib.ExitStack()

    def open(self) -> None:
        action = f"use the data directory {str(self._directory.path)!r}"
        with _files.explained(action, "mend that, or choose another"):
            close_in_children(self._locked.enter_context(self._directory.locked()))
            found = recover(self._directory, self._shard)
            self._directory.remove_before(found.first_generation if found else 1)
            if found:
                self._go_on(found)
                log.info("recovered the tables in %r", str(self._directory.path))
            # A log has one format throughout, so today's records go into a new one.
            if is_in_new_log := not found or found.start.format < FORMAT:
                self._begin_run()
            self._shard.end_recovery(LogJournal(self.writer, self._fail_to_write, self._sync))
            if found:
                _losses.doubt_or_trust(self._shard, found, self._directory.path, self._accept_loss)
                self._sync()  # The doubt must last before a new log hides its cause.
                # The newest log tells the next start who wrote it, and whether that one stopped.
                is_ours = found.start.boot == self._boot and not (self._boot and found.has_stopped)
                if not is_ours and not is_in_new_log and self.failure is None:
                    self._begin_run()
        if self.failure is not None:
            raise self.failure
        # With this limit, the first append has the loop work out when a compaction is due.
        self.writer.full_bytes = 0

    async def keep_syncing(self) -> None:
        """Run this as a task while the loop serves. With `fsync` it has nothing to do."""
        settled = self._position
        while self._is_running and not self._fsync:
            due = time.monotonic() + _SYNC_EVERY_SECONDS
            if (before := self._position) != settled:
                await self._sync_in_background()
                if not self._is_running:
                    return
                # Only a later record shows what was synced, and none may come. It needs no sync.
                is_idle = self._position == before
                self.writer.append_mark()
                settled = self._position if is_idle else before
            await self._tasks.sleep(max(due - time.monotonic(), 0))

    def stop(self) -> None:
        self._has_stopped = True
        self._sync()
        # After a failure the next log may exist, and it has recorded the size of this one.
        if self.failure is None:
            self._shard.apply(Stopped())
            self._sync()

    def close(self) -> None:
        """Lets the next server in. No compaction may be running."""
        self._logs.close()
        self._locked.close()

    def compact(self) -> None:
        """Starts the next log, and writes a snapshot as the state that it follows."""
        # A power cut must not keep the next log and lose this one's name.
        if self._fsync or not self._logs.is_named:
            self._sync()
        if self.failure is not None:
            return
        self._uncounted_bytes = -self.writer.size
        try:
            self._begin_next_log(self._fsync)
        except (OSError, MemoryError) as cause:
            self._end_compaction(cause)
            return
        self._uncounted_bytes, self._is_compacting = -self.writer.size, True
        outcome = self._tasks.start(self._write_state())
        outcome.add_done_callback(lambda _: self._end_compaction(outcome.exception()))

    @property
    def _is_running(self) -> bool:
        return self.failure is None and not self._has_stopped

    @property
    def _position(self) -> tuple[int, int]:
        return self._generation, self.writer.size

    def _sync(self) -> None:
        """Makes all that has been logged last, or halts."""
        self.writer.sync()
        if self.failure is None and not (self._fsync and self._logs.is_named):
            try:
                self._logs.sync()
            except OSError as cause:
                self._fail(cause)
            else:
                self.writer.set_synced(self.writer.size)

    async def _sync_in_background(self) -> None:
        generation, size = self._position
        try:
            await self._tasks.in_background(self._logs.sync)
        except OSError as cause:
            self._fail(cause)
        else:
            if generation == self._generation:
                self.writer.set_synced(size)

    def _compact_if_due(self) -> None:
        # A load's parts are in this log alone until it ends. The end of a load, or of a compaction,
        # calls this again.
        if self._is_compacting or self._catalog.loads or not self._is_running:
            return
        table_bytes = self._catalog.storage.table_bytes
        due_bytes = max(self._log_bytes, _LOG_TO_TABLES_RATIO * table_bytes) - self._uncounted_bytes
        if self.writer.size > due_bytes:
            self.compact()
        else:
            self.writer.full_bytes = due_bytes

    async def _write_state(self) -> None:
        def publish() -> None:
            with draft:
                draft.publish()

        reader = Reader(self._pre_images, self._catalog.tables)
        manifest = Manifest(new_id(), [], *self._catalog.place)
        draft = await reader.write(self._directory.file("state", self._generation), manifest)
        try:
            # Once the state is there, a recovery needs the start of this log.
            if not self._logs.is_named:
                await self._sync_in_background()
            if self.failure is not None:
                return
            await self._tasks.in_background(publish)
        finally:
            draft.close()
        await self._tasks.in_background(partial(self._directory.remove_before, self._generation))

    def _end_compaction(self, cause: BaseException | None) -> None:
        if cause is not None:
            where = str(self._directory.path)
            log.warning("the log in %r goes on growing, as a compaction failed: %s", where, cause)
        self._is_compacting = False
        self._compact_if_due()

    def _go_on(self, found: Recovered) -> None:
        self.server, self._generation = found.start.server, found.start.generation
        self._uncounted_bytes = found.earlier_bytes
        if found.cut_off:
            log.warning("dropped %r, which follows records that are lost", str(found.cut_off))
            found.cut_off.unlink()
        path = self._directory.file("log", self._generation)
        self._logs.add(file := os.open(path, os.O_WRONLY))
        if torn_bytes := os.fstat(file).st_size - found.whole_bytes:
            log.warning("dropped a torn end of %d bytes from %r", torn_bytes, str(path))
            os.ftruncate(file, found.whole_bytes)
        self._write_again(found.unsynced)
        self._logs.sync()
        self.writer.attach(file, found.whole_bytes, self._fsync)
        self.writer.set_synced(found.whole_bytes)

    def _begin_run(self) -> None:
        """Begins a log whose start is on the disk before any client is answered."""
        self._uncounted_bytes += self.writer.size
        self._begin_next_log(is_synced=True)

    def _write_again(self, unsynced: dict[int, range]) -> None:
        """What was replayed may be in the cache alone: it had no sync, or one that failed."""
        for generation, span in unsynced.items():
            with _files.opened(self._directory.file("log", generation), os.O_RDWR) as file:
                _files.rewrite(file, span)
                _files.sync(file)

    def _begin_next_log(self, is_synced: bool) -> None:
        """If it raises, the writer is still in the log before.

        With `is_synced` the new log is on the disk when this returns. The one before must be now.
        """
        catalog = self._catalog
        start = Start(
            FORMAT,
            self.server,
            self._generation + 1,
            self.writer.size,
            [catalog.as_carried(table) for table in catalog.tables],
            list(catalog.applied),
            list(catalog.dropped_models),
            self._boot,
        )
        path = self._directory.file("log", start.generation)
        draft, failures = path.with_name(f".{path.name}.partial"), list[OSError]()
        with contextlib.ExitStack() as undo:
            file = _files.open_file(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, is_private=True)
            undo.callback(os.close, file)
            first = LogWriter(lambda: None, failures.append)
            first.attach(file, 0, is_synced)
            first.append_note(encode(start))
            for table in self._catalog.tables:
                if table.steps.undo_session and not table.steps.repair_state.undo_is_skip:
                    for part in undo_parts(table.store):
                        first.append_note(encode(UndoPart(table.id)), part.data)
            if failures:
                raise failures[0]
            self._name_log(draft, path)
            undo.pop_all()
        self._logs.add(file)
        self._generation = start.generation
        self.writer.attach(file, first.size, self._fsync)
        if is_synced:
            self._sync()

    def _name_log(self, draft: Path, path: Path) -> None:
        try:
            _files.rename(draft, path)
        except OSError:
            # If the new log might be there after all, the one before it must not grow any more.
            try:
                path.unlink(missing_ok=True)
            except OSError as cause:
                self._fail(cause)
            raise

    def _fail(self, cause: OSError) -> None:
        path = self._directory.file("log", self._generation)
        self._halt(Code.FILE_ERROR, f"cannot append to {str(path)!r}: {cause.strerror}")

    def _halt(self, code: Code, cause: str) -> None:
        if self.failure is None:
            kept = ", and nothing that it acknowledged is lost" if self._fsync else ""
            message = f"{cause}. The server has stopped{kept}; mend that, and start it again"
            self.failure = error(code, message)
            log.error("%s", self.failure.message)
        self._scheduler.halt()

    def _fail_to_write(self, cause: BaseException) -> None:
        """The log is ahead of the tables now, so only a recovery can make them agree."""
        code = Code.OUT_OF_MEMORY if isinstance(cause, MemoryError) else Code.INTERNAL
        self._halt(code, f"cannot make a change that is in the log: {cause!r}")
