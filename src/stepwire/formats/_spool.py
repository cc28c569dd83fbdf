"""Keeps rows on the disk between two passes."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from stepwire._disk import _files
from stepwire.formats._rows import Keys, Values


class Spool:
    """A file with no name, beside `target`, since that disk is known to be meant for such sizes."""

    def __init__(self, target: Path, dim: int) -> None:
        self._target, self._dim, self._sizes, self.rows = target, dim, list[int](), 0
        if not (folder := target.resolve().parent).is_dir():
            raise ValueError(f"cannot write {target}: there is no directory {folder}")
        # A device or a pipe lies in no directory of the user's.
        is_file = target.is_file() or not target.exists()
        with self._explained():
            self._file = tempfile.TemporaryFile(dir=folder if is_file else None)  # noqa: SIM115

    def add(self, keys: Keys, values: Values) -> None:
        with self._explained():
            self._file.writelines([keys.tobytes(), values.tobytes()])
            self._file.flush()
        self._sizes.append(len(keys))
        self.rows += len(keys)

    def batches(self) -> Iterator[tuple[Keys, Values]]:
        self._file.seek(0)
        for size in filter(None, self._sizes):
            keys = np.frombuffer(self._file.read(8 * size), np.uint64)
            values = np.frombuffer(self._file.read(4 * size * self._dim), np.float32)
            yield keys, values.reshape(size, self._dim)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # A full disk has been reported already.
            self._file.close()

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return _files.explained(f"write beside {self._target}", "that file is unchanged")
