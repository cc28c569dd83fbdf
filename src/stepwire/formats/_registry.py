"""The formats by name, and opening a file, or a directory of parts, in one of them."""

import dataclasses
import importlib
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from stepwire.formats import (
    _npy,
    _paddle_tables,
    _paddle_text,
    _safetensors,
    _selected_rows,
    _sidecar,
    _tensorflow,
    _word_vectors,
)
from stepwire.formats._recognising import format_of_file
from stepwire.formats._rows import PART_SHIFT, BadFile, Choice, Incoming, Outgoing, RowBlock, about
from stepwire.store._settings import Zeros


def _parquet() -> ModuleType:
    try:
        return importlib.import_module("stepwire.formats._parquet")
    except ImportError as missing:
        raise ValueError(f'Parquet needs `pip install "stepwire[parquet]"`: {missing}') from None


WRITERS: dict[str, Callable[[Path, Outgoing], None]] = {
    "safetensors": _safetensors.write,
    "paddle-text": _paddle_text.write,
    "selected-rows": _selected_rows.write,
    "tensorflow": _tensorflow.write,
    "parquet": lambda path, rows: _parquet().write(path, rows),
}
# Each reader comes with the fields of Choice that it understands.
READERS: dict[str, tuple[Callable[[Path, Choice], Incoming], set[str]]] = {
    "safetensors": (_safetensors.read, {"keys", "values"}),
    "paddle-text": (_paddle_text.read, set()),
    "selected-rows": (_selected_rows.read, set()),
    "tensorflow": (_tensorflow.read, {"keys", "values"}),
    "parquet": (lambda path, choice: _parquet().read(path, choice), {"keys", "values"}),
    "npy": (_npy.read, {"keys"}),
    "word2vec": (_word_vectors.read_word2vec, {"first_column"}),
    "word2vec-binary": (_word_vectors.read_binary, {"first_column"}),
    "glove": (_word_vectors.read_glove, {"first_column"}),
    "paddle-common": (_paddle_tables.read_common, {"dim"}),
    "paddle-memory": (_paddle_tables.read_memory, {"dim", "paddle_rule"}),
}
SUFFIXES = {
    ".safetensors": "safetensors",
    ".txt": "paddle-text",
    ".ckpt": "tensorflow",
    ".parquet": "parquet",
}
_PART_PATTERNS = ("part-*", "*.parquet", "*.block*.txt")


def parts_in(directory: Path) -> list[Path]:
    """The files into which Spark or Paddle has split one table."""
    found = {each for pattern in _PART_PATTERNS for each in directory.glob(pattern)}
    return sorted(
        each for each in found if each.name[0] != "." and not each.name.endswith(_sidecar.SUFFIX)
    )


def format_of(path: Path) -> str:
    index = _tensorflow.index_of(path)
    is_its_part = index != Path(f"{path}.index")
    if index.is_file() and (is_its_part or not path.is_file()):
        return "tensorflow"
    return format_of_file(max(_files_of(path), key=lambda each: each.stat().st_size))


def open_rows(path: Path, name: str, choice: Choice) -> Incoming:
    read, understood = READERS[name]
    for field, value in choice._asdict().items():
        if value is not None and field not in understood:
            flag = field.replace("_", "-")
            raise BadFile(f"it is {name}, for which --{flag} means nothing; leave that out")
    if name == "tensorflow" or (files := _files_of(path)) == [path]:
        return read(path, choice)
    return _joined(files, lambda file: read(file, choice))


def stamp(path: Path, name: str) -> list[tuple[int, int, int]]:
    """Returns a value that differs once a file has been written again."""
    files = [_tensorflow.index_of(path)] if name == "tensorflow" else _files_of(path)
    return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, files)]


def _files_of(path: Path) -> list[Path]:
    if index := path.is_dir() and max(path.glob("*.index"), default=None):
        raise BadFile(f"it is a directory; name a checkpoint in it, as {index.with_suffix('')}")
    if not (files := parts_in(path) if path.is_dir() else [path]):
        raise BadFile("it is a directory, not an exported file; client.load() reads checkpoints")
    if not all(stat.S_ISREG(each.stat().st_mode) for each in files):
        raise BadFile("it is not a regular file, and so cannot be read twice; save it to one")
    return files


def _joined(files: list[Path], read: Callable[[Path], Incoming]) -> Incoming:
    parts = []
    for file in files:
        with about(file.name):
            parts.append(read(file))
    widest = max(parts, key=lambda each: each.dim)

    def batches() -> Iterator[RowBlock]:
        for number, (file, part) in enumerate(zip(files, parts, strict=True)):
            with about(file.name):
                if part.dim and (part.dim, part.has_words) != (widest.dim, widest.has_words):
                    raise BadFile("its dim or its kind of keys is not that of the other parts")
                for keys, values, places in part.batches():
                    yield RowBlock(keys, values, places + (number << PART_SHIFT))

    counts = [each.count for each in parts if each.count is not None]
    doubts = [f"{f.name}: {p.warning}" for f, p in zip(files, parts, strict=True) if p.warning]
    # The exports of several tables are together no table that has ever been read.
    are_alike = all(each.initializer == widest.initializer for each in parts)
    return dataclasses.replace(
        widest,
        initializer=widest.initializer if are_alike else Zeros(),
        count=sum(counts) if len(counts) == len(parts) else None,
        batches=batches,
        warning=next(iter(doubts), ""),
        parts=tuple(each.name for each in files),
    )
