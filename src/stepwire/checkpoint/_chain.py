"""Opens the base of a new delta. A chain that this process has read is not read again."""

import os
from functools import cached_property
from pathlib import Path

from stepwire._disk._files import as_path
from stepwire.checkpoint._checkpoint import Checkpoint, entries_in, open_layers
from stepwire.checkpoint._description import TableDescription
from stepwire.checkpoint._manifest import FILE_NAME, Base
from stepwire.checkpoint._share import Share
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

_CHAINS_MAX = 16

Signature = tuple[int, int, int] | None
Chain = dict[str, Signature]
"""Each manifest of a chain by its path, from the full checkpoint's on."""

# The chains that were whole when they were last read, by the id of the checkpoint that ends each.
_chains: dict[str, Chain] = {}


class DeltaBase:
    """The base of a delta that will be saved to `target`, which its chain must not need."""

    def __init__(self, paths: list[Path], target: Path) -> None:
        self._paths, given = paths, open_layers(paths)
        self.shares, self.id = given[-1], given[-1][0].manifest.id
        self.tables = {
            name: TableDescription.of(entries) for name, entries in entries_in(self.shares).items()
        }
        chain = self._known_chain() if len(given) == 1 else None
        if chain is None:
            chain = _signed([share for layer in self.whole.layers for share in layer])
        if str(target / FILE_NAME) in chain:
            raise ValueError(f"a delta cannot replace {str(target)!r}, which it needs as a base")
        _chains.pop(self.id, None)
        _chains[self.id] = chain
        for oldest in list(_chains)[:-_CHAINS_MAX]:
            _chains.pop(oldest, None)
        self.link = Base(self.id, [os.path.relpath(s.directory, target) for s in self.shares])
        self.directories = [Path(next(iter(chain))).parent, *(s.directory for s in self.shares)]
        """The directories that jobs save over: the full checkpoint's, and the base's own."""

    @cached_property
    def whole(self) -> Checkpoint:
        if (checkpoint := Checkpoint(self._paths)).id != self.id:
            raise saved_over()
        return checkpoint

    def _known_chain(self) -> Chain | None:
        """Asking the file system whether a manifest has changed costs far less than reading it."""
        own, below = _signed(self.shares), self.shares[0].manifest.base
        chain, needed = _chains.get(self.id), list(own)
        if chain is None and below is not None:
            chain, directory = _chains.get(below.id), self.shares[0].directory
            needed = [str(as_path(directory / path) / FILE_NAME) for path in below.paths]
        if chain is None or not all(path in chain for path in needed):
            return None
        is_intact = all(_signature(path) == known for path, known in chain.items())
        return chain | own if is_intact else None


def saved_over() -> StepwireError:
    return error(Code.INTERRUPTED, "the base was being saved over, so nothing was saved")


def _signed(shares: list[Share]) -> Chain:
    return {path: _signature(path) for path in (str(s.directory / FILE_NAME) for s in shares)}


def _signature(path: str) -> Signature:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size
