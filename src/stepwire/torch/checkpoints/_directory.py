"""The directory of a job's checkpoints: numbered folders, links to them, and which to keep."""

import contextlib
import re
import shutil
from collections import deque
from pathlib import Path

import stepwire as sw
from stepwire._disk import _files
from stepwire.checkpoint import _manifest
from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.checkpoint._share import read_ahead

_FOLDER = re.compile(r"(\d{6,})-step-\d+")
_NAME = re.compile(r"[^\W\d][\w.-]{0,99}")
LATEST, _DRAFT = "latest", ".draft"
_ABANDONED = "abandoned"  # A folder has this file once the job has gone back to an earlier one.
# A restore reads the whole chain, so a full checkpoint follows so many deltas.
_DELTAS_MAX = 16
_DELTA_BASE_BYTES_MIN = 64 << 10  # Below this, a folder that stands alone is worth more.


def check_name(name: str | None) -> None:
    if name is not None and (not _NAME.fullmatch(name) or name == LATEST):
        raise ValueError(f"a name is a letter and up to 99 of those, digits and _.-, not {name!r}")


def share_of(folder: Path, client: int) -> Path:
    """Where the tables of one of a model's clients are."""
    return folder / f"client-{client}" if client else folder


def shares_in(folder: Path) -> list[Path]:
    return [folder, *sorted(folder.glob("client-*"))]


def _is_checkpoint(path: Path) -> bool:
    return (path / _manifest.FILE_NAME).exists()


def _number(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


class Directory:
    def __init__(self, path: _files.PathLike) -> None:
        self.path = _files.as_path(path)
        self.draft = self.path / _DRAFT
        self._has_saved = False

    def check_is_no_checkpoint(self) -> None:
        if _is_checkpoint(self.path) or _FOLDER.fullmatch(self.path.name):
            raise ValueError(
                f"{str(self.path)!r} is one checkpoint, and not a job's directory of them; give "
                f"Checkpoints {str(self.path.parent)!r}, and call restore({self.path.name!r})"
            )

    def check_is_of(self, tables: list[str]) -> None:
        """Saves into another model's directory would in time remove all of its checkpoints."""
        saved = []
        with contextlib.suppress(sw.StepwireError):  # A damaged checkpoint must not stop a save.
            if (latest := self.find(None)) is not None:
                saved = [each.name for each in _manifest.read(latest).tables]
        if saved and set(saved).isdisjoint(tables):
            raise ValueError(
                f"{str(self.path)!r} is another model's, with table {saved[0]!r}, so nothing was "
                "saved; give each model a directory of its own"
            )

    def locked(self, outcome: str) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_files.explained(f"use {str(self.path)!r}", outcome))
            _files.make_directory(self.path)
            try:
                stack.enter_context(_files.locked(self.path / ".lock"))
            except BlockingIOError as cause:
                raise OSError(cause.errno, "another job is using it") from None
            return stack.pop_all()

    def _folders(self) -> list[Path]:
        """Returns the numbered folders, oldest first."""
        found = [each for each in self.path.glob("*") if _FOLDER.fullmatch(each.name)]
        return sorted(found, key=_number)

    def _by_worth(self) -> list[Path]:
        return sorted(self._folders(), key=lambda each: not (each / _ABANDONED).exists())

    def _names(self) -> list[Path]:
        """A copy that follows links has made folders of them."""
        named = (each for each in self.path.glob("*") if _NAME.fullmatch(each.name))
        return sorted(each for each in named if each.is_symlink() or _is_checkpoint(each))

    def _resolved(self, named: Path) -> Path:
        """The numbered folder that a name stands for or, if none is left, where it leads."""
        if not (named := named.resolve()).exists() or named in (folders := self._folders()):
            return named
        own = (named / _manifest.FILE_NAME).read_bytes()
        whole = (each for each in folders if _is_checkpoint(each))
        return next((f for f in whole if (f / _manifest.FILE_NAME).read_bytes() == own), named)

    def find(self, name: str | None) -> Path | None:
        """Returns None only if nothing has ever been saved here."""
        folders, names, chosen = self._by_worth(), self._names(), self.path / (name or LATEST)
        if chosen in (*folders, *names) and chosen.exists():
            return self._resolved(chosen)
        if name is None and (folders or not names):
            return folders[-1] if folders else None
        raise sw.StepwireError(
            "no_checkpoint",
            f"{str(self.path)!r} has no checkpoint {name or LATEST!r}; it has "
            f"{[each.name for each in (*names, *folders) if each.exists()]}",
        )

    def begin(self) -> Path:
        shutil.rmtree(self.draft, ignore_errors=True)
        _files.make_directory(self.draft)
        return self.draft

    def base_for(self, client: int) -> Path | None:
        """The share that a delta would follow, if its files are there and a delta would pay."""
        with contextlib.suppress(sw.StepwireError, OSError):
            if (latest := self.find(None)) not in (folders := self._folders()) or latest is None:
                return None
            chain = Checkpoint(base := share_of(latest, client))
            files = [file for table in chain.tables.values() for file in table.files]
            if any(file.path.stat().st_size != file.entry.bytes for file in files):
                return None
            full, *deltas = (_bytes(layer[0].manifest) for layer in chain.layers)
            # Where training changes most rows, the last delta shows it for as long as it is kept.
            recent = (_manifest.read(share_of(each, client)) for each in reversed(folders))
            last = next((_bytes(each) for each in recent if each.base), 0)
            pays = full >= _DELTA_BASE_BYTES_MIN and 2 * last < full and sum(deltas) + last < full
            if pays and len(deltas) < _DELTAS_MAX:
                # Every later save would be lost with a base that was damaged between two launches.
                deque(read_ahead([] if self._has_saved else files), 0)
                return base
        return None

    def publish(self, step: int, name: str | None) -> None:
        _files.sync_directory(self.draft)
        for share in shares_in(self.draft):
            Checkpoint(share)  # An older checkpoint must not go for one that does not open.
        _files.rename(self.draft, folder := self._next_folder(step))
        _files.sync_directory(self.path)
        for link in filter(None, (name, LATEST)):
            self.link(link, folder)
        self._has_saved = True

    def go_back(self, folder: Path) -> None:
        if not folder.exists() or (self.path / LATEST).resolve() == folder:
            return
        with self.locked("restore it again"):
            self.link(LATEST, folder)
            if folder in (folders := self._folders()):
                (folder / _ABANDONED).unlink(missing_ok=True)
                for later in folders[folders.index(folder) + 1 :]:
                    (later / _ABANDONED).touch()

    def _next_folder(self, step: int) -> Path:
        return self.path / f"{1 + max(map(_number, self._folders()), default=0):06}-step-{step}"

    def link(self, name: str, folder: Path) -> None:
        if (link := self.path / name) == folder:
            return
        (fresh := self.path / ".link").unlink(missing_ok=True)
        fresh.symlink_to(folder.name if folder.parent == self.path else folder)
        if not link.is_symlink() and _is_checkpoint(link):
            if self._resolved(link) == link:  # It is the only copy, and is kept like any other.
                tables = _manifest.read(link).tables
                _files.rename(link, self._next_folder(max(each.clock for each in tables)))
            else:
                self._remove(link)
        _files.rename(fresh, link)
        _files.sync_directory(self.path)

    def remove_old(self, keep: int) -> None:
        folders = self._folders()
        needed = {*self._by_worth()[-keep:], *(each.resolve() for each in self._names())}
        for share in [share for folder in needed for share in shares_in(folder)]:
            try:
                layers = Checkpoint(share).layers
            except sw.StepwireError as failure:
                if failure.code not in ("bad_checkpoint", "no_checkpoint"):
                    raise
                continue  # No base could make it whole again.
            needed.update(p for [each] in layers for p in (each.directory, each.directory.parent))
        for folder in reversed(folders):  # A delta goes before its base.
            if folder not in needed:
                self._remove(folder)

    def _remove(self, folder: Path) -> None:
        """The folder loses its name first, so that no named folder is ever half there."""
        shutil.rmtree(self.draft, ignore_errors=True)
        _files.rename(folder, self.draft)
        shutil.rmtree(self.draft)


def _bytes(manifest: _manifest.Manifest) -> int:
    return sum(part.bytes for table in manifest.tables for part in table.parts)
