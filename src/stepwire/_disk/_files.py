"""Every write, sync and rename that has to last goes through here.

The log's appends are the exception: csrc/log/appender.cpp makes those.

Call these functions as `_files.write(...)`, so that a test can make any one of them fail.
What they create with `is_private` is its owner's alone. Otherwise the umask decides.
"""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

if TYPE_CHECKING:
    from typing_extensions import Buffer

PathLike = str | os.PathLike[str]

_REWRITE_BYTES = 1 << 20


def as_path(given: PathLike) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"a path must be a string or a Path, not {given!r}")
    if not os.fspath(given):
        raise ValueError("the path is empty")
    return Path(os.path.realpath(os.path.expanduser(given)))


def write(descriptor: int, data: "Buffer") -> None:
    """Writes all of `data`, though one system call may take only a part."""
    rest = memoryview(data).cast("B")
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def sync(descriptor: int) -> None:
    """After a failure, Linux may take the file's bytes for written. They then read back until they
    leave the cache, and a second sync succeeds without them: discard the file, or rewrite() it.
    """
    os.fsync(descriptor)


def rewrite(descriptor: int, span: range) -> None:
    """Writes these bytes over themselves, so that the next sync must take them to the disk."""
    at = span.start
    while at < span.stop and (
        data := os.pread(descriptor, min(_REWRITE_BYTES, span.stop - at), at)
    ):
        at += os.pwrite(descriptor, data, at)


def rename(source: Path, target: Path) -> None:
    """The new name lasts once the target's directory has been synced."""
    moved = source.lstat()
    try:
        os.replace(source, target)
    except OSError:
        # Over NFS a rename can take effect and still fail, when the request is sent twice.
        with contextlib.suppress(OSError):
            if os.path.samestat(moved, target.lstat()):
                return
        raise


@contextlib.contextmanager
def locked(path: Path, is_private: bool = False) -> Iterator[BinaryIO]:
    """Creates a file if need be, and locks it. Raises BlockingIOError if another holder has it.

    NFS shares a lock between its hosts only for a regular file that is open for writing.
    """
    with open(path, "ab", opener=partial(open_file, is_private=is_private)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as cause:
            if cause.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            advice = "start NFS's lock daemon, or mount Lustre with -o flock"
            message = f"its file system cannot lock files ({cause.strerror}; {advice})"
            raise OSError(cause.errno, message, path) from None
        try:
            yield file
        finally:
            if not file.closed:
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may have the file open too.


def write_file(path: Path, data: "Buffer", is_private: bool = False) -> None:
    """Creates a file and syncs it. Its name lasts once its directory has been synced."""
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, is_private) as descriptor:
        write(descriptor, data)
        sync(descriptor)


def sync_directory(path: Path) -> None:
    with opened(path, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        sync(descriptor)


def make_directory(path: Path, is_private: bool = False) -> None:
    """Makes the directory and its parents, where they are missing."""
    if not path.is_dir():
        make_directory(path.parent, is_private)
        path.mkdir(0o700 if is_private else 0o777, exist_ok=True)
        try:
            sync_directory(path.parent)
        except OSError:
            with contextlib.suppress(OSError):
                path.rmdir()  # The next call must not find the directory and take it for lasting.
            raise


def make_private(path: PathLike) -> None:
    """Leaves links alone, and what is another user's, and file systems that keep no modes."""
    found = os.lstat(path)
    mode = {stat.S_IFDIR: 0o700, stat.S_IFREG: 0o600}.get(stat.S_IFMT(found.st_mode))
    if mode and found.st_uid == os.geteuid() and stat.S_IMODE(found.st_mode) != mode:
        try:
            os.chmod(path, mode)
        except OSError as cause:
            if cause.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
                raise


def open_file(path: PathLike, flags: int, is_private: bool) -> int:
    return os.open(path, flags, 0o600 if is_private else 0o666)


@contextlib.contextmanager
def opened(path: Path, flags: int, is_private: bool = False) -> Iterator[int]:
    descriptor = open_file(path, flags, is_private)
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
