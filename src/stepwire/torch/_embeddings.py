"""`torch.nn`'s two embedding modules, on a table."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import stepwire as sw
from stepwire.torch._tracing import cannot_trace, check_not_traced, uncompiled
from stepwire.torch._weight import Weight

_BAG_MODES = ("sum", "mean", "max")


def _as_ids(input: Any, device: torch.device | str) -> Tensor:
    """`device` is for ids that are not on one yet."""
    if not isinstance(input, Tensor):
        return torch.tensor(sw.as_keys(input).view(np.int64), device=device)
    if input.is_floating_point() or input.is_complex() or input.dtype == torch.bool:
        raise TypeError(f"ids must be integers or strings, not {input.dtype}")
    if input.is_nested and input.layout != torch.jagged:
        raise TypeError("nested ids must have layout=torch.jagged")
    return (input.values() if input.is_nested else input).long()


def _nested_like(jagged: Any, values: Tensor) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values, jagged.offsets(), jagged.lengths(), jagged._ragged_idx
    )


class TableModule(nn.Module):
    """What `Embedding` and `EmbeddingBag` have in common."""

    def __init__(self, table: sw.Table, padding_idx: int | str | None) -> None:
        super().__init__()
        if not isinstance(table, sw.Table):
            raise TypeError(f"expected a table from client.table(), not {type(table).__name__}")
        self._remote = Weight(table)
        self.embedding_dim: int = table.dim
        self.padding_idx: int | str | None = padding_idx
        self._padding_key = None if padding_idx is None else int(_as_ids([padding_idx], "cpu"))
        self._padding_is_stored = False  # As after distribute(), where it need not be zeros.

    @property
    def table(self) -> sw.Table:
        return self._remote.table

    @uncompiled
    def prefetch(self, input: Any) -> None:
        """Fetches ahead for a forward of the same ids, in this step or the next."""
        self._remote.prefetch(_as_ids(input, self._remote.switch.device))

    @uncompiled
    def _look_up(self, input: Any) -> tuple[Tensor, Tensor, int | None]:
        """A small weight, with the input and the `padding_idx` that go with it."""
        check_not_traced(self.table)
        lookup, rows = self._remote.fetch(_as_ids(input, self._remote.switch.device))
        padding = None
        if self._padding_key is not None:
            place = int(torch.searchsorted(lookup.keys, self._padding_key))
            if place < len(lookup.keys) and lookup.keys[place] == self._padding_key:
                padding = place
                if not self._padding_is_stored:
                    rows[place] = 0
        places = lookup.places
        if isinstance(input, Tensor) and input.is_nested:
            places = _nested_like(input, places)
        return self._remote.recorded(lookup.keys, rows, padding), places, padding

    def _first_rows(self, count: int) -> tuple[Tensor, int | None]:
        """With the `padding_idx` that goes with them."""
        with torch.no_grad():
            rows, _, padding = self._look_up(torch.arange(count, device="cpu"))
        return rows, padding

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}, padding_idx={self.padding_idx!r}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise cannot_trace(self.table)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if f"{prefix}weight" in state_dict:  # With strict=False it would be dropped in silence.
            raise RuntimeError(
                f"the state has {prefix}weight, but that is now table {self.table.name!r}; load "
                "it before distribute(), or take it out and give it to module.table.assign()"
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"the weight is table {self.table.name!r}, on the servers; use module.table to "
                "read or assign rows, or module.to_torch() for a copy"
            )
        return super().__getattr__(name)


class Embedding(TableModule):
    """As `torch.nn.Embedding`, for any 64-bit ids, or for strings in a list or array."""

    def __init__(self, table: sw.Table, *, padding_idx: int | str | None = None) -> None:
        super().__init__(table, padding_idx)

    def forward(self, input: Any) -> Tensor:
        rows, places, _ = self._look_up(input)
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

    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, places, padding = self._look_up(input)
        return functional.embedding_bag(
            places,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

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
