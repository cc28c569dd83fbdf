"""Writes a checkpoint so that, at every moment, its path has the old one or the new one whole."""

import contextlib
import fcntl
import os
import re
import shutil
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from stepwire._disk import _files
from stepwire.checkpoint import _manifest
from stepwire.checkpoint._manifest import FILE_NAME, Manifest, PartEntry, TableEntry
from stepwire.checkpoint._part import Part
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

# Each writer holds one part in memory, and mostly waits for the disk.
_WRITERS = 4
# The file stays, since a saver that had opened one that is removed would lock it all alone.
_LOCK_NAME = ".lock"


def is_being_written(directory: Path) -> bool:
    """Whether a save, on any host, is about to put another checkpoint at this path."""
    for root in (directory, _partial_of(directory)):
        # With no lock file, or none that we may lock, nobody whom we could see is saving there.
        with contextlib.suppress(OSError), (root / _LOCK_NAME).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def _partial_of(target: Path) -> Path:
    return target.parent / f".{target.name}.partial"


class Draft:
    """A checkpoint in the making: add() its parts, seal() it, publish() it, and always close().

    A new directory is written beside its target and renamed. Directories cannot replace each other
    in one step on every file system, so into one that exists go new parts beside the old, and the
    manifest is what is renamed. One thread at a time may use a draft. Unless it `is_private`,
    as in a data directory, the umask decides who may read it.
    """

    def __init__(self, target: Path, checkpoint_id: str, is_private: bool = True) -> None:
        self._target, self._is_private = target, is_private
        self._writing: deque[tuple[TableEntry, Future[PartEntry]]] = deque()
        self._count = 0
        self._kept = False
        with self._explained(), contextlib.ExitStack() as undo:
            self._target = Path(os.path.realpath(target))
            self._root = self._lock_root(undo)
            self._parts = self._root / _manifest.parts_directory(checkpoint_id)
            self._check_replaceable()
            # The mkdir comes first, because a change makes NFS forget what it had cached.
            self._parts.mkdir(0o700 if is_private else 0o777)
            undo.callback(self._discard)
            self._remove_leftovers()
            self._writers = undo.enter_context(ThreadPoolExecutor(_WRITERS, "stepwire-writer"))
            self._undo = undo.pop_all()

    def add(self, table: TableEntry, part: Part) -> None:
        """Writes a part in the background, and lists it in `table` by the end of seal()."""
        self._wait_for_writers(_WRITERS - 1)
        try:
            written = self._writers.submit(self._write, self._count, part)
        except RuntimeError:  # An exiting interpreter starts no threads, and may still save.
            (written := Future[PartEntry]()).set_result(self._write(self._count, part))
        self._writing.append((table, written))
        self._count += 1

    def seal(self, manifest: Manifest) -> None:
        """Makes everything last, short of taking the old checkpoint's place."""
        self._wait_for_writers(0)
        self._check_not_emptied(manifest)
        with self._explained():
            _files.write_file(self._parts / FILE_NAME, _manifest.encode(manifest), self._is_private)
            _files.sync_directory(self._parts)
            _files.sync_directory(self._root)

    def publish(self) -> None:
        with self._explained():
            _files.rename(self._parts / FILE_NAME, self._root / FILE_NAME)
            if self._root != self._target:
                _files.sync_directory(self._root)
                _files.rename(self._root, self._target)
        outcome = "it is in place, but may not survive a power cut; save it again"
        with _files.explained(f"sync the checkpoint {str(self._target)!r}", outcome):
            _files.sync_directory(self._target if self._root == self._target else self._root.parent)
            for parts in self._all_parts(self._target):
                if parts.name != self._parts.name:
                    shutil.rmtree(parts, ignore_errors=True)

    def keep(self) -> None:
        """Leaves a sealed draft on disk, since other shards may have published their shares."""
        self._kept = True

    def close(self) -> None:
        """Removes what was not published or kept."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return _files.explained(
            f"write the checkpoint {str(self._target)!r}", "what was there before is unchanged"
        )

    def _lock_root(self, undo: contextlib.ExitStack) -> Path:
        """Returns the directory to write in, which no other saver on any host is writing."""
        if not self._target.exists():
            partial = _partial_of(self._target)
            _files.make_directory(partial, self._is_private)
            self._lock(partial, undo)
            if not self._target.exists():
                return partial
            shutil.rmtree(partial, ignore_errors=True)  # Another saver has published meanwhile.
        self._lock(self._target, undo)
        return self._target

    def _lock(self, root: Path, undo: contextlib.ExitStack) -> None:
        # The saver before may have renamed or removed the directory while we were opening its lock.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            file = undo.enter_context(_files.locked(root / _LOCK_NAME, self._is_private))
            if os.path.samestat(os.fstat(file.fileno()), (root / _LOCK_NAME).stat()):
                return
        raise error(
            Code.FILE_ERROR,
            f"another save is writing {str(self._target)!r}; let one rank save, or give each its "
            "own path",
        )

    def _check_replaceable(self) -> None:
        path = self._root / FILE_NAME
        if path.exists() and _manifest.FORMAT.encode() not in path.read_bytes():
            raise error(
                Code.FILE_ERROR,
                f"{str(path)!r} is not a checkpoint's, and a save would replace it; choose another "
                "directory, or remove it",
            )

    def _check_not_emptied(self, manifest: Manifest) -> None:
        """A job that restarts on empty servers creates its tables anew, and may then save them."""
        if self._root != self._target or any(each.clock or each.rows for each in manifest.tables):
            return
        try:
            old = _manifest.read(self._target).tables
        except StepwireError:
            return  # Nothing is there that could be loaded.
        models = {table.model for table in manifest.tables}
        if lost := [each.name for each in old if each.clock and each.model not in models]:
            raise error(
                Code.FILE_ERROR,
                f"{str(self._target)!r} has the trained table {lost[0]!r}, and the servers have "
                "only new, empty ones, so nothing was saved; load it, remove it, or save elsewhere",
            )

    def _remove_leftovers(self) -> None:
        """Removes the parts of killed saves. Sealed parts stay until the next publish()."""
        path = self._root / FILE_NAME
        listed = path.read_bytes() if path.exists() else b""
        for parts in self._all_parts(self._root):
            needed = parts.name.encode() in listed or (parts / FILE_NAME).exists()
            if parts != self._parts and (not needed or self._root != self._target):
                # The manifest that stopped listing them may not have been synced.
                _files.sync_directory(self._root)
                shutil.rmtree(parts)

    @staticmethod
    def _all_parts(root: Path) -> list[Path]:
        return [path for path in root.iterdir() if re.fullmatch("parts-[0-9a-f]{16}", path.name)]

    def _discard(self) -> None:
        if self._root != self._target:
            if not self._kept and self._parts.exists():
                shutil.rmtree(self._root, ignore_errors=True)
            return
        # The disk is asked, since an interrupt can come between a rename and any note of it.
        with contextlib.suppress(OSError):
            path = self._root / FILE_NAME
            published = path.exists() and self._parts.name.encode() in path.read_bytes()
            if not published and not self._kept:
                shutil.rmtree(self._parts)

    def _write(self, number: int, part: Part) -> PartEntry:
        name = f"{self._parts.name}/{number:06}.safetensors"
        checksum = _manifest.checksum(part.data)
        with self._explained():
            _files.write_file(self._root / name, part.data, self._is_private)
        return PartEntry(name, len(part.data), checksum, *part.sizes)

    def _wait_for_writers(self, busy_max: int) -> None:
        while len(self._writing) > busy_max:
            table, written = self._writing.popleft()
            table.parts.append(written.result())
