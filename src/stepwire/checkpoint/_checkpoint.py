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
from stepwire.checkpoint._manifest import TableEntry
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
        newer = _KeySet()
        for layer in reversed(self.layers):
            mentioned = []
            for part in read_ahead(layer):
                if layer is not self.layers[0]:
                    mentioned.append(np.concatenate([part.keys, part.counter_keys, part.deleted]))
                rows, counters = newer.outside(part.keys), newer.outside(part.counter_keys)
                if self.settings.evict_after is not None:  # A delta lists no expired keys.
                    expired = self.clock - self.skipped - self.settings.evict_after
                    rows = rows[part.touched[rows] > expired]
                    counters = counters[part.counter_touched[counters] > expired]
                if len(rows) or len(counters):
                    yield take(part, rows, counters, rows[:0])
            if mentioned:
                newer.add(np.concatenate(mentioned))


class _KeySet:
    """Sorted runs, each under half as long as the last, so that few keys are sorted again."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.uint64]] = []

    def add(self, keys: NDArray[np.uint64]) -> None:
        while self._runs and len(self._runs[-1]) <= 2 * len(keys):
            keys = np.concatenate([self._runs.pop(), keys])
        if len(keys):
            self._runs.append(np.sort(keys))

    def outside(self, keys: NDArray[np.uint64]) -> NDArray[np.uint32]:
        """The positions of the keys that are not in the set."""
        is_outside = np.ones(len(keys), bool)
        for run in self._runs:
            is_outside &= run.take(np.searchsorted(run, keys), mode="clip") != keys
        return np.flatnonzero(is_outside).astype(np.uint32)


class Checkpoint:
    """A directory, the directories of the servers' shares, or a base and its deltas in order.

    The base of a delta is looked for where the delta says, unless it is given. Opening reads the
    manifests alone.
    """

    layers: list[list[Share]]
    """The shares of a whole checkpoint, then those of each delta in turn."""
    tables: dict[str, SavedTable]

    def __init__(self, paths: Paths) -> None:
        layers = deque(open_layers(as_paths(paths)))
        for earlier, later in itertools.pairwise(layers):
            _check_follows(earlier, later)
        seen = {layer[0].manifest.id for layer in layers}
        while layers[0][0].manifest.base is not None:
            layers.appendleft(_find_base(layers[0]))
            if layers[0][0].manifest.id in seen:
                raise _manifest.damaged(layers[0][0].directory, "is among its own bases")
            seen.add(layers[0][0].manifest.id)
        self.layers, self.tables = list(layers), {}
        for layer in self.layers:
            self.tables = _tables(layer, self.tables)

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


def open_layers(paths: list[Path]) -> list[list[Share]]:
    """The shares of each checkpoint that is given, and of no other."""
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
        found = open_layers([as_path(directory / path) for path in base.paths])[-1]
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


def entries_in(layer: list[Share]) -> dict[str, list[TableEntry]]:
    """What each share says of each table."""
    listed = [{table.name: table for table in share.manifest.tables} for share in layer]
    if any(each.keys() != listed[0].keys() for each in listed):
        raise _manifest.damaged(layer[0].directory, "has other tables than its fellow shares")
    return {name: [each[name] for each in listed] for name in listed[0]}


def _tables(layer: list[Share], earlier: dict[str, SavedTable]) -> dict[str, SavedTable]:
    """Uses up `earlier`, since a copy of each table's layers would grow with the chain."""
    tables = {}
    for name, entries in entries_in(layer).items():
        first = entries[0]
        below = earlier.get(name) if first.delta else None
        if first.delta and below is None:
            raise _manifest.damaged(layer[0].directory, f"changes {name!r}, which its base lacks")
        others = [each.settings for each in entries] + ([below.settings] if below else [])
        if any(map(first.settings.differences, others)):
            raise _manifest.damaged(layer[0].directory, f"disagrees on the settings of {name!r}")
        # The shares take turns, so that a load keeps all the servers busy.
        turns = itertools.zip_longest(*map(Share.files, layer, entries))
        files = [file for turn in turns for file in turn if file is not None]
        (layers := below.layers if below else []).append(files)
        tables[name] = SavedTable.of(entries, layers=layers)
    return tables
