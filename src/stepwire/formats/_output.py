"""Writes a file beside its target, so that a failure leaves the old one whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from stepwire._disk import _files
from stepwire.formats._rows import Keys, Outgoing, Values


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[BinaryIO]]:
    """A new file for each path. None is renamed until all are on the disk."""
    targets = [Path(os.path.realpath(path)) for path in paths]
    for path, target in zip(paths, targets, strict=True):
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file; name a file to write")
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no directory {target.parent}")
    drafts = [target.with_name(f".stepwire-{secrets.token_hex(8)}.partial") for target in targets]
    try:
        with contextlib.ExitStack() as opened:
            files: list[BinaryIO] = [opened.enter_context(draft.open("xb")) for draft in drafts]
            for draft, target in zip(drafts, targets, strict=True):
                if target.exists():
                    shutil.copymode(target, draft)
            yield files
            for file in files:
                file.flush()
                _files.sync(file.fileno())
        for draft, target in zip(drafts, targets, strict=True):
            _files.rename(draft, target)
    except OSError as failure:
        if failure.errno is None or (failure.filename and Path(failure.filename) not in drafts):
            raise  # The failure came from reading the rows.
        raise OSError(failure.errno, failure.strerror, str(paths[-1])) from failure
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()
    outcome = "it is in place, but may not survive a power cut; export it again"
    with _files.explained(f"sync {str(paths[-1])!r}", outcome):
        for parent in {target.parent for target in targets}:
            _files.sync_directory(parent)


def write_columns(
    file: BinaryIO, rows: Outgoing, keys_at: int, values_at: int
) -> Iterator[tuple[Keys, Values]]:
    """Lays the keys in one run and the values in another. Yields each batch once it is written."""
    for keys, values in rows.batches:
        file.seek(keys_at)
        keys_at += file.write(keys.tobytes())
        file.seek(values_at)
        values_at += file.write(values.tobytes())
        yield keys, values
