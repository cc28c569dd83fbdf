"""Keeps a server's log: recovers from it, goes on with it, and folds it as it grows."""

import contextlib
import fcntl
import logging
import os
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from stepwire.server._contents import as_stored, native_store
from stepwire.server._recovery import Recovered, recover
from stepwire.server._transfer import Surroundings
from stepwire.store import _files
from stepwire.store._checkpoint import StoredTable, write_share
from stepwire.store._data_directory import DataDirectory
from stepwire.store._log_notes import FORMAT, Carried, LoadEnded, Start, Stopped
from stepwire.store._log_writer import LogWriter
from stepwire.transports._forks import close_in_children
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import encode

log = logging.getLogger("stepwire")

# A fold writes the tables once, so at this ratio it adds a quarter to what the log writes.
_LOG_TO_TABLES_RATIO = 4


class Durability:
    """Call open() before the loop runs, and stop() after. In between it is the loop's alone.

    When an append fails the loop halts, with no further answer, and `failure` says why.
    """

    def __init__(self, around: Surroundings, path: Path, fsync: bool, log_bytes: int) -> None:
        self.server = secrets.token_hex(16)
        """The identity that clients know the server by. open() gives back the earlier one."""
        self.failure: StepwireError | None = None
        self._around, self._catalog = around, around.catalog
        self._directory, self._fsync, self._log_bytes = DataDirectory(path), fsync, log_bytes
        self._writer = LogWriter(partial(around.loop.post, self._fold_if_due), self._fail)
        self._generation = 0
        self._uncounted_bytes = 0  # With the writer's size, what has come since the last fold.
        self._folding = False
        self._log, self._locked = contextlib.ExitStack(), contextlib.ExitStack()

    def open(self) -> None:
        assert self._around.storage is not None
        action = f"use the data directory {str(self._directory.path)!r}"
        with _files.explained(action, "mend that, or choose another"):
            lock = self._locked.enter_context(close_in_children(self._directory.lock()))
            # A child that has yet to exec would keep the lock past a mere close.
            self._locked.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            found = recover(self._directory, self._catalog, self._around.storage)
            self._directory.remove_before(found.first_generation if found else 1)
            if found:
                self._go_on(found)
                log.info("recovered the tables in %r", str(self._directory.path))
            else:
                self._begin_next_log()
        self._catalog.journal.writer = self._writer
        self._catalog.after_load_or_drop = self._fold_if_due
        for load in found.unended_loads if found else ():
            self._catalog.journal.note(LoadEnded(load, None))
        for table in self._catalog.tables:
            self._catalog.journal.follow(table)
            table.steps.recovered()
        if self.failure is not None:
            raise self.failure
        self._writer.full_bytes = 0  # The first append looks.

    def stop(self) -> None:
        self._catalog.journal.note(Stopped())

    def close(self) -> None:
        """Lets the next server in. No fold may be running."""
        self._log.close()
        self._locked.close()

    def fold(self) -> None:
        """Starts the next log, and has a worker write the state that it follows."""
        tables = list(self._catalog.tables)
        stored = [as_stored(table) for table in tables]
        self._uncounted_bytes = -self._writer.size
        try:
            self._begin_next_log()
        except OSError as cause:
            self._end_fold(cause)
            return
        self._uncounted_bytes, self._folding = -self._writer.size, True
        self._around.holds.read(tables, partial(self._write_state, stored), self._state_written)

    def _fold_if_due(self) -> None:
        # A load's parts are in this log alone until it ends. It calls again, as a fold does.
        if self._folding or self._catalog.being_loaded or self.failure is not None:
            return
        table_bytes = sum(native_store(table).bytes for table in self._catalog.tables)
        due_bytes = max(self._log_bytes, _LOG_TO_TABLES_RATIO * table_bytes) - self._uncounted_bytes
        if self._writer.size > due_bytes:
            self.fold()
        else:
            self._writer.full_bytes = due_bytes

    def _write_state(self, tables: list[StoredTable]) -> None:
        """On a worker. Once the state is there, a recovery needs this log's first record."""
        with _files.opened(self._directory.file("log", self._generation), os.O_RDONLY) as file:
            _files.sync(file)
        _files.sync_directory(self._directory.path)
        write_share(self._directory.file("state", self._generation), tables, *self._catalog.place)

    def _state_written(self, outcome: Future[None]) -> None:
        if (cause := outcome.exception()) is not None:
            self._end_fold(cause)
            return
        remove: Callable[[], None] = partial(self._directory.remove_before, self._generation)
        self._around.in_background(remove, lambda removed: self._end_fold(removed.exception()))

    def _end_fold(self, cause: BaseException | None) -> None:
        if cause is not None:
            where = str(self._directory.path)
            log.warning("the log in %r goes on growing, as a fold failed: %s", where, cause)
        self._folding = False
        self._fold_if_due()

    def _go_on(self, found: Recovered) -> None:
        self.server, self._generation = found.server, found.generation
        self._uncounted_bytes = found.earlier_bytes
        path = self._directory.file("log", found.generation)
        file = self._log.enter_context(_files.opened(path, os.O_WRONLY))
        if torn_bytes := os.fstat(file).st_size - found.whole_bytes:
            log.warning("dropped a torn record of %d bytes from %r", torn_bytes, str(path))
            os.ftruncate(file, found.whole_bytes)
        if self._fsync:  # A killed server may have written what it did not sync.
            _files.sync(file)
            _files.sync_directory(self._directory.path)
        self._writer.attach(file, found.whole_bytes, self._fsync)

    def _begin_next_log(self) -> None:
        """If it raises, the writer is still in the log before."""
        carried = [
            Carried(self._catalog.describe(table), table.load, table.steps.events())
            for table in self._catalog.tables
        ]
        start = Start(FORMAT, self.server, self._generation + 1, self._writer.size, carried)
        path = self._directory.file("log", start.generation)
        draft, failures = path.with_name(f".{path.name}.partial"), list[OSError]()
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(_files.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
            first = LogWriter(lambda: None, failures.append)
            first.attach(file, 0, self._fsync)
            first.append_note(encode(start))
            if failures:
                raise failures[0]
            _files.rename(draft, path)
            self._log, earlier = undo.pop_all(), self._log
        self._generation = start.generation
        self._writer.attach(file, first.size, self._fsync)
        try:
            earlier.close()
            if self._fsync:
                _files.sync_directory(self._directory.path)
        except OSError as cause:
            self._fail(cause)

    def _fail(self, cause: OSError) -> None:
        if self.failure is None:
            path = self._directory.file("log", self._generation)
            self.failure = error(
                Code.FILE_ERROR,
                f"cannot append to {str(path)!r}: {cause.strerror}. The server has stopped, and "
                "nothing that it acknowledged is lost; mend that, and start it again",
            )
            log.error("%s", self.failure.message)
        self._around.loop.halt()
