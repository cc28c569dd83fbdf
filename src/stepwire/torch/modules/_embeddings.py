"""`torch.nn`'s two embedding modules, on a table."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

import stepwire as sw
from stepwire._runs._binding import Binding
from stepwire.torch.modules import _fetching
from stepwire.torch.modules._features import as_ids, flat_ids
from stepwire.torch.modules._fetching import Ids, Prefetch
from stepwire.torch.modules._lookup import Layout
from stepwire.torch.modules._reading import Read, Reader
from stepwire.torch.modules._tracing import check_not_traced, uncompiled
from stepwire.torch.modules._weight import Weight
from stepwire.torch.modules._weight_user import WeightUser

_BAG_MODES = ("sum", "mean", "max")


def _nested_like(jagged: Any, values: Tensor) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values, jagged.offsets(), jagged.lengths(), jagged._ragged_idx
    )


@functools.lru_cache(maxsize=1 << 16)
def _layout(table: str, dim: int, is_mean: bool) -> Layout:
    return Layout([(table, dim)], [(0, 0, is_mean)])


@functools.lru_cache(maxsize=64)
def _even_bounds(count: int, size: int) -> NDArray[np.int64]:
    return np.arange(count + 1) * size


class TableModule(WeightUser):
    """What `Embedding` and `EmbeddingBag` have in common."""

    embedding_dim: int
    padding_idx: int | str | None

    def __init__(self, table: sw.Table, padding_idx: int | str | None) -> None:
        super().__init__()
        if not isinstance(table, sw.Table):
            raise TypeError(f"expected a table from client.table(), not {type(table).__name__}")
        self._remote, self._reader = Weight(Binding.of(table)), Reader()
        self.embedding_dim, self.padding_idx = table.dim, padding_idx
        if padding_idx is not None:
            sw.as_keys([padding_idx])  # This call raises for what is no key.

    @uncompiled
    def prefetch(self, input: Any) -> None:
        """Fetches ahead for a forward of the same ids, in this step or the next."""
        _fetching.start([self._expect(input)], is_alone=True)

    def _expect(self, input: Any) -> Prefetch:
        ids = self._as_ids(input)
        return self._reader.expect([self._remote], self._described(ids), ids.is_cuda)

    def _as_ids(self, input: Any) -> Tensor:
        check_not_traced(self._remote.name)
        return as_ids(input, self._remote.switcher)

    def _described(self, ids: Tensor) -> Ids:
        values, is_mean = flat_ids(ids), vars(self).get("mode") == "mean"
        layout = _layout(self._remote.name, self.embedding_dim, is_mean)
        return Ids(layout, values, _even_bounds(1, len(values)))

    def _read(self, ids: Tensor) -> Read:
        weight = self._remote
        return self._reader.read([weight], weight.switcher, self._described(ids), ids.is_cuda)

    def _is_plain(self, input: Any, ids: Tensor) -> bool:
        """Whether our own kernels can do without torch's operations."""
        is_float32 = self._remote.switcher.tensor.dtype == torch.float32
        is_nested = isinstance(input, Tensor) and input.is_nested
        return is_float32 and ids.is_cpu and not is_nested and self.padding_idx is None

    def _look_up(self, input: Any, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """A small weight, with the input and the `padding_idx` that go with it."""
        read, padding = self._read(ids), None
        if self.padding_idx is not None:
            key = sw.as_keys([self.padding_idx]).view(np.int64)
            name = self._remote.name
            for padding in np.flatnonzero(read.lookup.keys[name] == key).tolist():
                self._clear_padding(read.lookup.rows[name][padding])
        [rows] = read.rows(ids.device, self._remote.switcher.tensor.dtype, padding)
        places = read.places(ids.device)[0].view(ids.shape)
        if isinstance(input, Tensor) and input.is_nested:
            places = _nested_like(input, places)
        return rows, places, padding

    def _clear_padding(self, row: NDArray[np.float32]) -> None:
        row[:] = 0

    @torch.no_grad()
    def _first_rows(self, count: int) -> tuple[Tensor, int | None]:
        """Returns the rows of keys 0 to `count` - 1, and the `padding_idx` that goes with them."""
        if self._remote.trainer is not None:
            self._remote.trainer.settle()
        rows, _, padding = self._look_up(None, torch.arange(count, device="cpu"))
        return rows.clone(), padding

    def extra_repr(self) -> str:
        return f"{self._remote.name!r}, {self.embedding_dim}, padding_idx={self.padding_idx!r}"


class Embedding(TableModule):
    """As `torch.nn.Embedding`, for any 64-bit ids, or for strings in a list or array."""

    def __init__(self, table: sw.Table, *, padding_idx: int | str | None = None) -> None:
        super().__init__(table, padding_idx)

    @uncompiled
    def forward(self, input: Any) -> Tensor:
        if self._is_plain(input, ids := self._as_ids(input)):
            return self._read(ids).pooled(None, None, (*ids.shape, self.embedding_dim))
        rows, places, _ = self._look_up(input, ids)
        return functional.embedding(places, rows)

    def to_torch(self, num_embeddings: int) -> nn.Embedding:
        """A plain module on the CPU, with a copy of the rows of keys 0 to `num_embeddings` - 1."""
        rows, padding = self._first_rows(num_embeddings)
        return nn.Embedding(num_embeddings, self.embedding_dim, padding_idx=padding, _weight=rows)


class EmbeddingBag(TableModule):
    """As `torch.nn.EmbeddingBag`, for any 64-bit ids, or for strings in a list or array."""

    def __init__(
        self,
        table: sw.Table,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | str | None = None,
    ) -> None:
        if mode not in _BAG_MODES:
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        super().__init__(table, padding_idx)
        self.mode: str = mode
        self.include_last_offset: bool = include_last_offset

    @uncompiled
    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        ids = self._as_ids(input)
        is_plain = self._is_plain(input, ids) and self.mode != "max" and per_sample_weights is None
        if is_plain and (bounds := self._bounds(ids, offsets)) is not None:
            return self._read(ids).pooled(bounds, None)
        rows, places, padding = self._look_up(input, ids)
        return functional.embedding_bag(
            places,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

    def _bounds(self, ids: Tensor, offsets: Tensor | None) -> NDArray[np.int64] | None:
        """Where each bag starts, and the last ends. None leaves odd input for torch to judge."""
        if offsets is None:
            return _even_bounds(*ids.shape) if ids.dim() == 2 else None
        if ids.dim() != 1 or offsets.dim() != 1 or offsets.is_floating_point() or not len(offsets):
            return None
        bounds = np.append(offsets.numpy(force=True), [] if self.include_last_offset else len(ids))
        return bounds.astype(np.int64) if (bounds[0], bounds[-1]) == (0, len(ids)) else None

    def to_torch(self, num_embeddings: int) -> nn.EmbeddingBag:
        """A plain module on the CPU, with a copy of the rows of keys 0 to `num_embeddings` - 1."""
        rows, padding = self._first_rows(num_embeddings)
        return nn.EmbeddingBag(
            num_embeddings,
            self.embedding_dim,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
            _weight=rows,
        )
