"""The logs that a server has open: the newest, and any before it that still need a sync."""

import mmap
import os
import threading
from pathlib import Path

from stepwire._disk import _files


class OpenLogs:
    """Any thread may call sync(). The rest is for the loop's thread."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files: list[int] = []
        self._named: int | None = None
        # The kernel reports a failure to one sync alone, so syncs take turns and share it here.
        self._syncing = threading.Lock()
        self._failure: OSError | None = None

    @property
    def is_named(self) -> bool:
        """Whether the newest log's name is on the disk."""
        return self._files[-1] == self._named

    def add(self, file: int) -> None:
        """Takes over the descriptor of a new log."""
        self._files.append(file)

    def sync(self) -> None:
        """Brings all that has been logged to the disk, with the logs' names."""
        with self._syncing:
            if self._failure is not None:
                raise self._failure
            *earlier, newest = self._files.copy()
            try:
                for file in (*earlier, newest):
                    _files.sync(file)
                    _release_cache(file)
                if newest != self._named:
                    _files.sync_directory(self._directory)
            except OSError as cause:
                self._failure = cause
                raise
            self._named = newest
            for _ in earlier:
                os.close(self._files.pop(0))

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())


def _release_cache(file: int) -> None:
    """Only a restart reads a log, and new records are quicker to write into reused pages."""
    # The last page stays, or the next append would have to read it back.
    if pages := os.fstat(file).st_size // mmap.PAGESIZE:
        os.posix_fadvise(file, 0, pages * mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
