"""Keeps a table's initializer in a second file, for the formats that have no room for it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec
import xxhash

from stepwire.formats._initializers import moved
from stepwire.formats._output import replacing
from stepwire.formats._rows import BadFile, Incoming, Outgoing, check_dim
from stepwire.store._settings import Initializer, Zeros

SUFFIX = ".stepwire.json"
_SAMPLE_BYTES = 1 << 20


class _Sidecar(msgspec.Struct):
    stepwire_export: Literal["1"]
    table: str
    dim: int
    initializer: Initializer
    fingerprint: str


def _beside(path: Path) -> Path:
    return Path(os.path.realpath(path) + SUFFIX)


def _fingerprint(path: Path) -> str:
    """Tells the file from one that has replaced it, without reading all of it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(max(size - _SAMPLE_BYTES, 0))
        return xxhash.xxh3_64_hexdigest(start + file.read(_SAMPLE_BYTES), size)


@contextlib.contextmanager
def replacing_both(path: Path, rows: Outgoing) -> Iterator[BinaryIO]:
    """A file that has rows, and whose absent keys are zeros, needs no sidecar."""
    if rows.count and rows.initializer == Zeros():
        with replacing(path) as (file,):
            yield file
        if os.path.isfile(_beside(path)):
            _beside(path).unlink()
        return
    # The file is renamed last, so that it never appears without its sidecar.
    with replacing(_beside(path), path) as (sidecar, file):
        yield file
        file.flush()
        initializer, fingerprint = moved(rows.initializer, rows.name), _fingerprint(Path(file.name))
        stated = _Sidecar("1", rows.name, rows.dim, initializer, fingerprint)
        sidecar.write(msgspec.json.encode(stated) + b"\n")


def completed(path: Path, rows: Incoming) -> Incoming:
    """The rows, with what their sidecar says, if they have one."""
    if not os.path.isfile(sidecar := _beside(path)):
        return rows
    try:
        with sidecar.open("rb") as file:
            text = file.read(_SAMPLE_BYTES).decode("utf-8-sig")
        stated = msgspec.json.decode(text, type=_Sidecar)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as fault:
        raise BadFile(f"{sidecar.name} beside it is damaged ({fault}); copy that again") from None
    if stated.fingerprint != _fingerprint(path):
        stale = (
            f"it has changed since it was exported, so {sidecar.name} beside it is not used; "
            "delete that, and give --settings if absent keys should not be zeros"
        )
        return dataclasses.replace(
            rows, warning=". Also, ".join(filter(None, [rows.warning, stale]))
        )
    dim = rows.dim or check_dim(stated.dim, f"{sidecar.name} gives the dim")
    return dataclasses.replace(rows, dim=dim, initializer=stated.initializer)
