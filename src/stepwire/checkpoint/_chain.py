"""Opens the base of a new delta, at a cost that does not grow with the base's chain."""

import contextlib
import os
from functools import cached_property
from pathlib import Path

from stepwire._disk._files import as_path
from stepwire.checkpoint._checkpoint import Checkpoint, entries_in, open_layers
from stepwire.checkpoint._description import TableDescription
from stepwire.checkpoint._manifest import Base, Link
from stepwire.checkpoint._share import Share, open_share
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

# Each delta checks so many earlier ones, from where the last stopped, so that a gap in a chain
# ends its deltas: at once in a short chain, and after a round at most in a long one.
LINKS_CHECKED = 8

Layer = list[Share]


class DeltaBase:
    """The base of a delta that will be saved to `target`, which its chain must not need."""

    def __init__(self, paths: list[Path], target: Path) -> None:
        self._paths, self._target = paths, target
        given = open_layers(paths)
        self.shares, self.id = given[-1], given[-1][0].manifest.id
        self.tables = {
            name: TableDescription.of(entries) for name, entries in entries_in(self.shares).items()
        }
        found = None
        # Whatever is amiss, the walk down the whole chain says it best, or finds it harmless.
        with contextlib.suppress(StepwireError):
            found = self._check_part() if len(given) == 1 else None
        self.link, opened = found or self._check_all()
        self.directories = [share.directory for layer in opened for share in layer]
        if target in self.directories:
            raise ValueError(f"a delta cannot replace {str(target)!r}, which it needs as a base")

    @cached_property
    def whole(self) -> Checkpoint:
        if (checkpoint := Checkpoint(self._paths)).id != self.id:
            raise saved_over()
        return checkpoint

    def _check_all(self) -> tuple[Base, list[Layer]]:
        layers = self.whole.layers
        return self._base(layers[0], len(layers), None), layers

    def _check_part(self) -> tuple[Base, list[Layer]] | None:
        below = self.shares[0].manifest.base
        if below is None or below.root is None or self._may_need_target(below.root, below.depth):
            return None
        root = _follow(self.shares, below.root)
        opened = [_follow(self.shares, below.unchecked or below)]
        while (link := opened[-1][0].manifest.base) and len(opened) < LINKS_CHECKED:
            opened.append(_follow(opened[-1], link))
        unchecked = self._link(_follow(opened[-1], link)) if link else None
        return self._base(root, below.depth + 1, unchecked), [self.shares, root, *opened]

    def _may_need_target(self, root: Link, depth: int) -> bool:
        """False unless the target holds a checkpoint that grew from this root before the base."""
        try:
            old = open_share(self._target).manifest
        except StepwireError as failure:
            return failure.code != "no_checkpoint"
        if old.base is None:
            return old.id == root.id
        return old.base.root is None or (old.base.root.id == root.id and old.base.depth < depth)

    def _base(self, root: Layer, depth: int, unchecked: Link | None) -> Base:
        return Base(self.id, self._link(self.shares).paths, self._link(root), depth, unchecked)

    def _link(self, layer: Layer) -> Link:
        paths = [os.path.relpath(share.directory, self._target) for share in layer]
        return Link(layer[0].manifest.id, paths)


def saved_over() -> StepwireError:
    return error(Code.INTERRUPTED, "the base was being saved over, so nothing was saved")


def _follow(delta: Layer, link: Link) -> Layer:
    found = open_layers([as_path(delta[0].directory / path) for path in link.paths])[-1]
    if found[0].manifest.id != link.id:
        raise saved_over()
    return found
