"""The formats by name, and which of them a file is in."""

import stat
from collections.abc import Callable
from pathlib import Path

from stepwire.store.formats import _paddle_text, _safetensors, _selected_rows, _tensorflow
from stepwire.store.formats._rows import BadFile, Choice, Incoming, Outgoing

WRITERS: dict[str, Callable[[Path, Outgoing], None]] = {
    "safetensors": _safetensors.write,
    "paddle-text": _paddle_text.write,
    "selected-rows": _selected_rows.write,
    "tensorflow": _tensorflow.write,
}
SUFFIXES = {".safetensors": "safetensors", ".txt": "paddle-text", ".ckpt": "tensorflow"}


def format_of(path: Path) -> str:
    """By the first bytes, which no two formats share."""
    index = _tensorflow.index_of(path)
    is_its_part = index != Path(f"{path}.index")
    if index.is_file() and (is_its_part or not path.is_file()):
        return "tensorflow"
    _require_file(path)
    with path.open("rb") as file:
        start = file.read(9)
    if start[4:] == b"\0\0\0\0{" and any(start[:4]):
        return "safetensors"
    return "selected-rows" if start[:4] == bytes(4) else "paddle-text"


def open_rows(path: Path, name: str, choice: Choice) -> Incoming:
    if name == "tensorflow":
        return _tensorflow.read(path, choice)
    _require_file(path)
    if name == "safetensors":
        return _safetensors.read(path, choice)
    if choice != Choice():
        raise BadFile(f"it is {name}, which has no tensors for --keys and --values to name")
    return (_selected_rows.read if name == "selected-rows" else _paddle_text.read)(path)


def stamp(path: Path, name: str) -> tuple[int, int, int]:
    """Differs once the file has been written again."""
    status = (_tensorflow.index_of(path) if name == "tensorflow" else path).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _require_file(path: Path) -> None:
    if path.is_dir():
        if index := max(path.glob("*.index"), default=None):
            raise BadFile(f"it is a directory; name a checkpoint in it, as {index.with_suffix('')}")
        raise BadFile("it is a directory, not an exported file; client.load() reads checkpoints")
    if not stat.S_ISREG(path.stat().st_mode):
        raise BadFile("it is not a regular file, and so cannot be read twice; save it to one")
