"""A table's initializer as an export states it, so that an import reads absent keys alike."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from stepwire.formats._rows import BadFile, Outgoing
from stepwire.store._settings import Initializer, Normal, Uniform, Zeros, seed_of


def moved(initializer: Initializer, source: str, target: str | None = None) -> Initializer:
    """What gives table `target`, or any table, the initial rows of table `source`."""
    if not isinstance(initializer, Normal | Uniform):
        return initializer
    number, name = seed_of(initializer, source)
    return replace(initializer, seed=number if name == target else (number, name))


def encode(rows: Outgoing) -> bytes:
    return msgspec.json.encode(moved(rows.initializer, rows.name))


def decode(text: bytes | str) -> Initializer:
    try:
        initializer: Initializer = msgspec.json.decode(text, type=Initializer)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as fault:
        raise BadFile(f"its initializer is damaged ({fault}); copy it again") from None
    return initializer


def as_metadata(rows: Outgoing) -> dict[str, str]:
    return {"stepwire_export": "1", "table": rows.name, "initializer": encode(rows).decode()}


def in_metadata(metadata: Mapping[str, object]) -> Initializer:
    stated = metadata.get("initializer") if "stepwire_export" in metadata else None
    return Zeros() if stated is None else decode(str(stated))
