"""Finds a key that comes twice, among more keys than fit in memory."""

import tempfile
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stepwire.formats._rows import Keys

_RUN_KEYS = 1 << 21
# One part of every run is in memory at a time: 8 MB for each billion keys.
_PARTS = 1024
_PART_STARTS = np.arange(_PARTS, dtype=np.uint64) * np.uint64(2**64 // _PARTS)
# This factor spreads sequential ids over the parts. It is odd, so that it can be undone.
_SPREAD = 0x9E3779B97F4A7C15


def _sort_and_look(pieces: list[Keys]) -> tuple[Keys, int | None]:
    spread = np.concatenate([np.empty(0, np.uint64), *pieces])
    spread.sort()
    twice = spread[1:][spread[1:] == spread[:-1]]
    return spread, int(twice[0]) * pow(_SPREAD, -1, 2**64) % 2**64 if len(twice) else None


def find_repeat(batches: Iterable[Keys], run_keys: int = _RUN_KEYS) -> int | None:
    """Sorts the keys a run at a time into a temporary file, and then compares part with part."""
    runs: list[NDArray[np.intp]] = []  # Where in the file each part of the run starts.
    waiting: list[Keys] = []
    held = 0
    with tempfile.TemporaryFile() as file:
        for keys in batches:
            waiting.append(keys * np.uint64(_SPREAD))
            if (held := held + len(keys)) >= run_keys:
                run, repeat = _sort_and_look(waiting)
                if repeat is not None:
                    return repeat
                runs.append(file.tell() + 8 * _bounds(run))
                try:
                    file.write(run.data)
                    file.flush()
                except OSError as failure:
                    raise OSError(failure.errno, failure.strerror, tempfile.gettempdir()) from None
                waiting, held = [], 0
        last, repeat = _sort_and_look(waiting)
        if repeat is not None or not runs:
            return repeat
        bounds = _bounds(last)
        for part in range(_PARTS):
            pieces = [last[bounds[part] : bounds[part + 1]]]
            for starts in runs:
                file.seek(starts[part])
                pieces.append(np.frombuffer(file.read(starts[part + 1] - starts[part]), np.uint64))
            if (repeat := _sort_and_look(pieces)[1]) is not None:
                return repeat
    return None


def _bounds(run: Keys) -> NDArray[np.intp]:
    return np.append(np.searchsorted(run, _PART_STARTS), len(run))
