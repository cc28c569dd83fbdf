"""A whole model as a directory: a file for each table, and an index of them."""

import contextlib
import io
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stepwire._disk import _files
from stepwire.checkpoint._checkpoint import SavedTable

INDEX = "tables.json"
_MODEL_STATE = "model.pt"  # stepwire.torch.Checkpoints keeps the dense layers under this name.
_STEM_CHARACTERS_MAX = 50  # Even in 4-byte characters, a file's name stays below 255 bytes.


class Bundle:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self.scratch, self._folder = scratch, folder
        self.index: dict[str, dict[str, Any]] = {}

    def place(self, table: str, suffix: str, **facts: Any) -> Path:
        """A table's name may be any text, so its file gets a number and the safe part of it."""
        stem = re.sub(r"[^\w.-]", "_", table)[-_STEM_CHARACTERS_MAX:]
        self.index[table] = {"file": f"{len(self.index):03}-{stem}{suffix}", **facts}
        return self._folder / str(self.index[table]["file"])

    def add_dense(self, name: str, saved: SavedTable) -> None:
        shape, dim = saved.settings.shape or (), saved.settings.dim
        pieces = np.zeros((-(-math.prod(shape) // dim), dim), np.float32)
        if saved.rows != len(pieces):
            raise ValueError(f"{name!r} has {saved.rows:,} of its {len(pieces):,} pieces")
        for part in saved.parts():
            pieces[part.keys] = part.values
        np.save(data := io.BytesIO(), pieces.ravel()[: math.prod(shape)].reshape(shape))
        _files.write_file(self.place(name, ".npy", step=saved.clock, shape=shape), data.getbuffer())

    def add_model_state(self, checkpoint: Path) -> None:
        if (source := checkpoint / _MODEL_STATE).is_file():
            _files.write_file(self._folder / _MODEL_STATE, source.read_bytes())


@contextlib.contextmanager
def building(target: Path) -> Iterator[Bundle]:
    """The directory appears whole, or not at all."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{target} is there already; name a new directory, or remove it")
    parent = (target := target.resolve()).parent
    if not parent.is_dir():
        raise ValueError(f"cannot write {target}: there is no directory {parent}")
    drafts = Path(tempfile.mkdtemp(".partial", ".stepwire-", parent))
    try:
        (folder := drafts / "model").mkdir()
        yield (bundle := Bundle(folder, drafts / "saved"))
        _files.write_file(folder / INDEX, json.dumps(bundle.index, indent=1).encode())
        _files.sync_directory(folder)
        _files.rename(folder, target)
        _files.sync_directory(parent)
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
