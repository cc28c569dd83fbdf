"""Every write, sync and rename that has to last goes through here.

Call them as `_files.write(...)`, so that a test can make any one of them fail.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

if TYPE_CHECKING:
    from typing_extensions import Buffer

PathLike = str | os.PathLike[str]


def as_path(given: PathLike) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"a path must be a string or a Path, not {given!r}")
    if not os.fspath(given):
        raise ValueError("the path is empty")
    return Path(os.path.realpath(os.path.expanduser(given)))


def write(descriptor: int, data: "Buffer") -> None:
    """Writes all of it."""
    rest = memoryview(data).cast("B")
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def sync(descriptor: int) -> None:
    os.fsync(descriptor)


def rename(source: Path, target: Path) -> None:
    """Lasts once the target's directory has been synced."""
    os.replace(source, target)


def write_file(path: Path, data: "Buffer") -> None:
    """Creates a file and syncs it. Its name lasts once its directory has been synced."""
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        write(descriptor, data)
        sync(descriptor)


def sync_directory(path: Path) -> None:
    with opened(path, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        sync(descriptor)


def make_directory(path: Path) -> None:
    """Makes it, and its parents, where they are missing."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)


@contextlib.contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def explained(action: str, outcome: str) -> Iterator[None]:
    """Turns an OSError into `file_error`: cannot `action`, why, and `outcome`."""
    try:
        yield
    except StepwireError:
        raise  # A timeout is an OSError too.
    except OSError as cause:
        where = f" ({os.fsdecode(cause.filename)!r})" if cause.filename else ""
        message = f"cannot {action}: {cause.strerror or cause}{where}; {outcome}"
        raise error(Code.FILE_ERROR, message) from cause
