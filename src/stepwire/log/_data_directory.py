"""The files of a server's `data_dir`, and the lock that keeps a second server out."""

import contextlib
import logging
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from stepwire._disk import _files
from stepwire.checkpoint._share import open_share
from stepwire.log._changes import Start
from stepwire.log._records import damaged, follows_sync, read_start, records
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

log = logging.getLogger("stepwire")

# Our logs and states have these names, even unfinished ones. Other files are the operator's.
_OURS = re.compile(
    r"(?P<unfinished>\.)?(?P<kind>log|state)-(?P<number>[0-9]{10})(?(unfinished)\.partial)"
)


class DataDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, kind: str, number: int) -> Path:
        return self.path / f"{kind}-{number:010}"

    def numbers(self, kind: str) -> list[int]:
        matches = filter(None, map(_OURS.fullmatch, os.listdir(self.path)))
        return sorted(
            int(m["number"]) for m in matches if m["kind"] == kind and not m["unfinished"]
        )

    def generations(self) -> range:
        """The generations whose logs a recovery replays. Raises if a file is missing."""
        logs, states = self.numbers("log"), self.numbers("state")
        if not logs and not states:
            return range(0)
        if not states and 1 not in logs:
            raise damaged(self.file("state", logs[0]), "it is missing")
        first = max(states, default=1)
        needed = range(first, max([first, *logs]) + 1)
        for generation in needed:
            if generation not in logs:
                raise damaged(self.file("log", generation), "it is missing")
        return needed

    def newest_state(self) -> Path | None:
        states = self.numbers("state")
        return self.file("state", states[-1]) if states else None

    def is_cut_off(self, before: Start, whole_bytes: int) -> bool:
        """Whether a power cut has parted the newest log, not yet synced, from the one before.

        `before` starts that one, of which `whole_bytes` could be read.
        """
        generation = before.generation + 1
        path = self.file("log", generation)
        if before.boot is None or generation != self.numbers("log")[-1] or follows_sync(path):
            return False
        with contextlib.closing(records(path)) as each:
            first = next(each, None)
        return first is None or read_start(path, first).follows_bytes != whole_bytes

    def check_follows(self, generation: int, start: Start, whole_bytes: int) -> None:
        """`whole_bytes` is how much of the log before this one could be read."""
        if start.follows_bytes != whole_bytes:
            cause = f"it is whole for {whole_bytes:,} of {start.follows_bytes:,} bytes"
            raise damaged(self.file("log", generation - 1), cause)

    @contextlib.contextmanager
    def locked(self) -> Iterator[BinaryIO]:
        """Creates the directory if need be, and gives the file that is locked."""
        _files.make_directory(self.path.parent)
        _files.make_directory(self.path, is_private=True)
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(_files.locked(self.path / "lock", is_private=True))
            except BlockingIOError:
                raise error(
                    Code.DATA_DIR_IN_USE,
                    f"another server is using {str(self.path)!r}; stop that one, or give each "
                    "server a data directory of its own",
                ) from None
            self._make_private()
            yield file

    def remove_before(self, generation: int) -> None:
        """Removes the earlier generations and all drafts, so no draft may be in use."""
        matches = filter(None, map(_OURS.fullmatch, os.listdir(self.path)))
        old = [
            self.path / m[0] for m in matches if m["unfinished"] or int(m["number"]) < generation
        ]
        if old:
            _files.sync_directory(self.path)  # The state that replaces them must last first.
        for path in old:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _make_private(self) -> None:
        """A directory may have been made by its operator, by a copy, or by an earlier release."""
        is_shared = bool(self.path.stat().st_mode & stat.S_ISVTX)
        is_used = bool(self.numbers("log"))
        for path in self.path.iterdir():
            if _OURS.fullmatch(path.name) or path.name == "lock":
                _make_tree_private(path)
            elif path.name == "checkpoints" and path.is_dir() and not path.is_symlink():
                is_shared |= not (is_used and _make_checkpoints_private(path))
            elif path.is_dir() and path.name != "lost+found":
                is_shared = True
        # Closing a directory such as /tmp or /var/lib would shut other programs out of theirs.
        if not is_shared:
            _files.make_private(self.path)
        if (mode := stat.S_IMODE(self.path.stat().st_mode)) & (stat.S_IWGRP | stat.S_IWOTH):
            log.warning(
                "other users may write to %r (mode %o), and it is not this server's alone to "
                "close; name a new directory inside it as the data directory",
                str(self.path),
                mode,
            )


def _make_checkpoints_private(folder: Path) -> bool:
    """Returns whether the folder is ours alone. Other programs have folders of this name too."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return False
    # The draft of a checkpoint has a hidden name.
    found = [each for each in folder.iterdir() if not (each.is_symlink() or each.name[0] == ".")]
    ours = [each for each in found if _is_checkpoint(each)]
    for each in ours:
        _make_tree_private(each)
    if is_ours_alone := ours == found:
        _files.make_private(folder)
    return is_ours_alone


def _is_checkpoint(path: Path) -> bool:
    try:
        open_share(path)
    except StepwireError:
        return False
    return True


def _make_tree_private(path: Path) -> None:
    _files.make_private(path)
    if not path.is_symlink() and path.is_dir() and os.access(path, os.R_OK | os.X_OK):
        for each in path.iterdir():
            _make_tree_private(each)
