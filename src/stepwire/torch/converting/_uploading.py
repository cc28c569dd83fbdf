"""A weight, and its optimizer's state, as the source of a table's first rows."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import stepwire as sw
from stepwire.torch.converting._matching import WarmStart
from stepwire.torch.modules._gradient import on_host

_UPLOAD_FLOATS = 1 << 22  # A weight goes in pieces, so that one on a GPU is never copied whole.


class WeightSource:
    def __init__(self, weight: Tensor, start: WarmStart | None) -> None:
        self._weight, self._start = weight.detach(), start
        self.rows = 0 if weight.is_meta else len(weight)

    def _pieces(self) -> Iterator[tuple[slice, NDArray[np.int64], NDArray[np.float32]]]:
        at_once = max(1, _UPLOAD_FLOATS // self._weight.shape[1])
        for at in range(0, self.rows, at_once):
            piece = slice(at, min(at + at_once, self.rows))
            yield piece, np.arange(piece.start, piece.stop), on_host(self._weight[piece]).numpy()

    def upload(self, table: sw.Table, replace: bool) -> None:
        start = self._start
        if start and start.steps > table.step and not len(table):  # Steps would age any rows.
            with table.session() as session:
                while session.step < start.steps:
                    session.submit([], np.empty((0, table.dim)))
        for piece, keys, rows in self._pieces():
            slots = start and torch.cat([on_host(each[piece]) for each in start.slots], 1)
            table.assign(keys, rows, replace=replace, slots=slots)

    def is_in(self, table: sw.Table) -> bool:
        if self._start or table.step or len(table) != self.rows:
            return False
        return all(np.array_equal(table.pull(keys), rows) for _, keys, rows in self._pieces())
