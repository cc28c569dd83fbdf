"""Keeps a server's log: recovers from it, goes on with it, and compacts it as it grows."""

import contextlib
import logging
import os
import secrets
from functools import partial
from pathlib import Path

from stepwire._disk import _files
from stepwire.checkpoint._columns import undo_parts
from stepwire.checkpoint._manifest import Manifest, new_id
from stepwire.log._changes import FORMAT, Start, Stopped, UndoPart
from stepwire.log._data_directory import DataDirectory
from stepwire.log._writer import LogWriter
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


class WriteAheadLog:
    """Call open() before the loop runs, and stop() after. In between, only the loop uses it.

    When an append fails the loop halts, with no further answer, and `failure` says why.
    """

    def __init__(
        self,
        shard: Shard,
        scheduler: Scheduler,
        pre_images: PreImageBound,
        path: Path,
        fsync: bool,
        log_bytes: int,
    ) -> None:
        self.server = secrets.token_hex(16)
        """The identity that clients know the server by. open() gives back the earlier one."""
        self.failure: StepwireError | None = None
        self._shard, self._catalog, self._scheduler = shard, shard.catalog, scheduler
        self._pre_images, self._tasks = pre_images, pre_images.tasks
        self._directory, self._fsync, self._log_bytes = DataDirectory(path), fsync, log_bytes
        self.writer = LogWriter(partial(scheduler.post, self._compact_if_due), self._fail)
        self._generation = 0
        # The writer's size plus this number gives the bytes logged since the last compaction.
        self._uncounted_bytes = 0
        self._is_compacting = self._has_stopped = False
        self._log, self._locked = contextlib.ExitStack(), contextlib.ExitStack()

    def open(self) -> None:
        action = f"use the data directory {str(self._directory.path)!r}"
        with _files.explained(action, "mend that, or choose another"):
            close_in_children(self._locked.enter_context(self._directory.locked()))
            found = recover(self._directory, self._shard)
            self._directory.remove_before(found.first_generation if found else 1)
            if found:
                self._go_on(found)
                if found.format < FORMAT:
                    self._leave_old_log()
                log.info("recovered the tables in %r", str(self._directory.path))
            else:
                self._begin_next_log()
        self._shard.end_recovery(LogJournal(self.writer, self._fail_to_write))
        if self.failure is not None:
            raise self.failure
        # With this limit, the first append has the loop work out when a compaction is due.
        self.writer.full_bytes = 0

    def stop(self) -> None:
        self._has_stopped = True
        # After a failure the next log may exist, and it has recorded the size of this one.
        if self.failure is None:
            self._shard.apply(Stopped())

    def close(self) -> None:
        """Lets the next server in. No compaction may be running."""
        self._log.close()
        self._locked.close()

    def compact(self) -> None:
        """Starts the next log, and writes a snapshot as the state that it follows."""
        self.writer.sync()
        if self.failure is not None:
            return
        self._uncounted_bytes = -self.writer.size
        try:
            self._begin_next_log()
        except (OSError, MemoryError) as cause:
            self._end_compaction(cause)
            return
        self._uncounted_bytes, self._is_compacting = -self.writer.size, True
        outcome = self._tasks.start(self._write_state())
        outcome.add_done_callback(lambda _: self._end_compaction(outcome.exception()))

    def _compact_if_due(self) -> None:
        # A load's parts are in this log alone until it ends. The end of a load, or of a compaction,
        # calls this again.
        if self._is_compacting or self._catalog.loads or self.failure or self._has_stopped:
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
                self._sync_log()
                draft.publish()

        reader = Reader(self._pre_images, self._catalog.tables)
        manifest = Manifest(new_id(), [], *self._catalog.place)
        draft = await reader.write(self._directory.file("state", self._generation), manifest)
        try:
            await self._tasks.in_background(publish)
        finally:
            draft.close()
        await self._tasks.in_background(partial(self._directory.remove_before, self._generation))

    def _sync_log(self) -> None:
        """A worker runs this. Once the state is there, a recovery needs this log's first record."""
        with _files.opened(self._directory.file("log", self._generation), os.O_RDWR) as file:
            try:
                _files.sync(file)
            except OSError:
                # The server goes on in this log, so its bytes must not just drop out of the cache.
                _files.rewrite(file, range(os.fstat(file).st_size))
                raise
        _files.sync_directory(self._directory.path)

    def _end_compaction(self, cause: BaseException | None) -> None:
        if cause is not None:
            where = str(self._directory.path)
            log.warning("the log in %r goes on growing, as a compaction failed: %s", where, cause)
        self._is_compacting = False
        self._compact_if_due()

    def _go_on(self, found: Recovered) -> None:
        self.server, self._generation = found.server, found.generation
        self._uncounted_bytes = found.earlier_bytes
        path = self._directory.file("log", found.generation)
        file = self._log.enter_context(_files.opened(path, os.O_WRONLY))
        if torn_bytes := os.fstat(file).st_size - found.whole_bytes:
            log.warning("dropped a torn record of %d bytes from %r", torn_bytes, str(path))
            os.ftruncate(file, found.whole_bytes)
        if self._fsync or found.was_syncing:
            self._write_again(found.unsynced)
        self.writer.attach(file, found.whole_bytes, self._fsync)

    def _leave_old_log(self) -> None:
        """A log has one format throughout, so today's records go into a new one."""
        self._uncounted_bytes += self.writer.size
        with _files.opened(self._directory.file("log", self._generation), os.O_RDWR) as file:
            _files.sync(file)  # The next log records this one's size.
        self._begin_next_log()

    def _write_again(self, unsynced: dict[int, range]) -> None:
        """What was replayed may be in the cache alone: it had no sync, or one that failed."""
        for generation, span in unsynced.items():
            with _files.opened(self._directory.file("log", generation), os.O_RDWR) as file:
                _files.rewrite(file, span)
                _files.sync(file)
        _files.sync_directory(self._directory.path)

    def _begin_next_log(self) -> None:
        """If it raises, the writer is still in the log before."""
        catalog = self._catalog
        start = Start(
            FORMAT,
            self.server,
            self._generation + 1,
            self.writer.size,
            [catalog.as_carried(table) for table in catalog.tables],
            list(catalog.applied),
            list(catalog.dropped_models),
        )
        path = self._directory.file("log", start.generation)
        draft, failures = path.with_name(f".{path.name}.partial"), list[OSError]()
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(_files.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
            first = LogWriter(lambda: None, failures.append)
            first.attach(file, 0, self._fsync)
            first.append_note(encode(start))
            for table in self._catalog.tables:
                if table.steps.undo_session and not table.steps.repair_state.undo_is_skip:
                    for part in undo_parts(table.store):
                        first.append_note(encode(UndoPart(table.id)), part.data)
            if failures:
                raise failures[0]
            self._name_log(draft, path)
            self._log, earlier = undo.pop_all(), self._log
        self._generation = start.generation
        self.writer.attach(file, first.size, self._fsync)
        try:
            earlier.close()
            if self._fsync:
                _files.sync_directory(self._directory.path)
        except OSError as cause:
            self._fail(cause)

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
            self.failure = error(
                code,
                f"{cause}. The server has stopped, and nothing that it acknowledged is lost; mend "
                "that, and start it again",
            )
            log.error("%s", self.failure.message)
        self._scheduler.halt()

    def _fail_to_write(self, cause: BaseException) -> None:
        """The log is ahead of the tables now, so only a recovery can make them agree."""
        code = Code.OUT_OF_MEMORY if isinstance(cause, MemoryError) else Code.INTERNAL
        self._halt(code, f"cannot make a change that is in the log: {cause!r}")
