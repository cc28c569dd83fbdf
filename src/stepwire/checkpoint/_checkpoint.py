"""Opens a checkpoint of any kind: one directory, the servers' shares, or a chain of deltas."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stepwire._disk._files import PathLike, as_path
from stepwire.checkpoint import _manifest
from stepwire.checkpoint._columns import take
from stepwire.checkpoint._description import TableDescription
from stepwire.checkpoint._part import Part
from stepwire.checkpoint._share import PartFile, Share, open_share, read_ahead, sealed_ids
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

Paths = PathLike | Iterable[PathLike]


class SavedTable(TableDescription, kw_only=True):
    layers: list[list[PartFile]]
    """The files of a whole table, then those of each delta in turn."""

    @property
    def files(self) -> list[PartFile]:
        return [file for layer in self.layers for file in layer]

    def parts(self) -> Iterator[Part]:
        """Every row and counter once, as the newest delta has it, and none that has gone.

        The reading keeps 8 bytes in memory for each key that a delta mentions.
        """
        newer = np.empty(0, np.uint64)
        for layer in reversed(self.layers):
            mentioned = [newer]
            for part in read_ahead(layer):
                if layer is not self.layers[0]:
                    mentioned.append(np.concatenate([part.keys, part.counter_keys, part.deleted]))
                rows, counters = _outside(part.keys, newer), _outside(part.counter_keys, newer)
                if self.settings.evict_after is not None:  # A delta lists no expired keys.
                    expired = self.clock - self.skipped - self.settings.evict_after
                    rows = rows[part.touched[rows] > expired]
                    counters = counters[part.counter_touched[counters] > expired]
                if len(rows) or len(counters):
                    yield take(part, rows, counters, rows[:0])
            if len(mentioned) > 1:
                newer = np.sort(np.concatenate(mentioned))


def _outside(keys: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """The positions of the keys that are not in `ordered`."""
    if not len(ordered):
        return np.arange(len(keys), dtype=np.uint32)
    nearest = ordered.take(np.searchsorted(ordered, keys), mode="clip")
    return np.flatnonzero(nearest != keys).astype(np.uint32)


class Checkpoint:
    """A directory, the directories of the servers' shares, or a base and its deltas in order.

    The base of a delta is looked for where the delta says, unless it is given. Opening reads the
    manifests alone.
    """

    layers: list[list[Share]]
    """The shares of a whole checkpoint, then those of each delta in turn."""
    tables: dict[str, SavedTable]

    def __init__(self, paths: Paths) -> None:
        self.layers = _layers(as_paths(paths))
        for earlier, later in itertools.pairwise(self.layers):
            _check_follows(earlier, later)
        seen = {layer[0].manifest.id for layer in self.layers}
        while self.layers[0][0].manifest.base is not None:
            self.layers.insert(0, _find_base(self.layers[0]))
            if self.layers[0][0].manifest.id in seen:
                raise _manifest.damaged(self.layers[0][0].directory, "is among its own bases")
            seen.add(self.layers[0][0].manifest.id)
        self.tables = {}
        for layer in self.layers:
            self.tables = _tables(layer, self.tables)

    @property
    def directories(self) -> list[Path]:
        return [share.directory for layer in self.layers for share in layer]

    @property
    def id(self) -> str:
        return self.layers[-1][0].manifest.id


def common_id(ids: Sequence[Sequence[str]]) -> str | None:
    """Given each share's published id and then its sealed ones: one that all of them can give."""
    return next((own[0] for own in ids if all(own[0] in other for other in ids)), None)


def as_paths(given: Paths) -> list[Path]:
    if isinstance(given, str | os.PathLike):
        return [as_path(given)]
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise TypeError(f"a checkpoint is given by its path, or a list of paths, not {given!r}")
    if not (paths := [as_path(each) for each in given]):
        raise ValueError("the list of a checkpoint's directories is empty")
    return paths


def _layers(paths: list[Path]) -> list[list[Share]]:
    shares = deque(open_share(path) for path in paths)
    layers = []
    while shares:
        first = shares[0]
        layer = [shares.popleft() for _ in range(min(first.manifest.shards, len(shares)))]
        agreed = common_id([[each.manifest.id, *sealed_ids(each.directory)] for each in layer])
        if agreed is None:
            raise error(
                Code.BAD_CHECKPOINT,
                f"{[str(each.directory) for each in layer]} are not shares of one checkpoint; give "
                f"the {first.manifest.shards} directories that one call of checkpoint() wrote",
            )
        layer = [
            each if each.manifest.id == agreed else open_share(each.directory, agreed)
            for each in layer
        ]
        given, shards = sorted(each.manifest.shard for each in layer), layer[0].manifest.shards
        if len(given) != shards or given != list(range(shards)):
            raise error(
                Code.BAD_CHECKPOINT,
                f"{str(first.directory)!r} is one of {shards} shares, but those of shards {given} "
                "were given; give a list with each share's directory once",
            )
        layers.append(layer)
    return layers


def _check_follows(earlier: list[Share], later: list[Share]) -> None:
    base, where = later[0].manifest.base, str(later[0].directory)
    if base is None or base.id != earlier[0].manifest.id:
        kind = "is not a delta" if base is None else f"is a delta of {base.paths} ({base.id})"
        raise error(
            Code.BAD_CHECKPOINT,
            f"{where!r} {kind}, so it cannot follow {str(earlier[0].directory)!r} "
            f"({earlier[0].manifest.id}). A base must not be saved over while its deltas are "
            "needed, and a list has the base first, then each delta in order",
        )


def _find_base(delta: list[Share]) -> list[Share]:
    base, directory = delta[0].manifest.base, delta[0].directory
    assert base is not None
    try:
        found = _layers([as_path(directory / path) for path in base.paths])[-1]
    except StepwireError as failure:
        if failure.code != "no_checkpoint":
            raise
        raise error(
            Code.BAD_CHECKPOINT,
            f"{str(directory)!r} is a delta, and its base {base.paths} is missing; put it back, or "
            "give a list with the base first, then each delta in order",
        ) from None
    _check_follows(found, delta)
    return found


def _tables(layer: list[Share], earlier: dict[str, SavedTable]) -> dict[str, SavedTable]:
    listed = [{table.name: table for table in share.manifest.tables} for share in layer]
    if any(each.keys() != listed[0].keys() for each in listed):
        raise _manifest.damaged(layer[0].directory, "has other tables than its fellow shares")
    tables = {}
    for name, first in listed[0].items():
        entries = [each[name] for each in listed]
        below = earlier.get(name) if first.delta else None
        if first.delta and below is None:
            raise _manifest.damaged(layer[0].directory, f"changes {name!r}, which its base lacks")
        others = [each.settings for each in entries] + ([below.settings] if below else [])
        if any(map(first.settings.differences, others)):
            raise _manifest.damaged(layer[0].directory, f"disagrees on the settings of {name!r}")
        # The shares take turns, so that a load keeps all the servers busy.
        turns = itertools.zip_longest(*map(Share.files, layer, entries))
        files = [file for turn in turns for file in turn if file is not None]
        layers = [*below.layers, files] if below else [files]
        tables[name] = SavedTable.of(entries, layers=layers)
    return tables
