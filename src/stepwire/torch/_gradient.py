"""A table's gradient on this rank, kept where PyTorch's own tools look for gradients."""

from collections.abc import Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

_NORMS = (torch.linalg.vector_norm, torch._foreach_norm)


def _refuse_loss(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "the loss uses model.parameters(), which has only stand-ins for a table's rows; penalise "
        "the batch's rows instead, and leave out the parameters with '_remote.' in their names"
    )


def _set_grad(slot: Tensor, rows: Tensor | None) -> None:
    """A gradient must have its parameter's shape only at the moment when it is assigned."""
    empty = slot.data
    try:
        if rows is not None:
            slot.data = empty.new_zeros(()).expand(rows.shape)
        slot._grad = rows
    finally:
        slot.data = empty


class _Slot(nn.Parameter):
    """An empty parameter, whose gradient may have any shape."""

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Self:
        slot: Self = Tensor._make_subclass(cls, data, True)
        slot.register_hook(_refuse_loss)  # type: ignore[no-untyped-call]
        slot.requires_grad = requires_grad
        return slot

    grad = property(lambda self: self._grad, _set_grad)


class _RankShare(Tensor):
    """Refuses the norm that `torch.nn.utils.clip_grad_norm_` takes, which differs on each rank."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NORMS:
            raise RuntimeError(
                "each rank holds only its share of a table's gradient, so clipping by this norm "
                "would drive the ranks' dense weights apart; use optimizer.clip_grad_norm_()"
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def merged(keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each key once, with the sum of its rows."""
    unique, places = torch.unique(keys, return_inverse=True)
    sums = rows.new_zeros(len(unique), rows.shape[1])
    return unique, sums.index_add_(0, places.to(rows.device), rows)


class Gradient(nn.Module):
    """One row for each key, as the `grad` of a parameter.

    So `zero_grad`, clipping and `GradScaler` reach it with no help from us.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.slot = _Slot(torch.empty(0))
        self.beside_replicas = False  # Whether the model has weights that DDP keeps equal.
        self._dim, self._version_given = dim, 0
        self._keys = torch.empty(0, dtype=torch.int64, device="cpu")

    def get(self) -> tuple[Tensor, Tensor]:
        rows = self.slot.grad
        # Rows that zero_grad(set_to_none=False) has wiped are absent: Adam would move them.
        if rows is None or (self._has_changed(rows) and not rows.any()):
            return self._keys[:0], self.slot.new_empty(0, self._dim)
        return self._keys, rows.detach()

    def _has_changed(self, rows: Tensor) -> bool:
        return rows._version != self._version_given or len(rows) != len(self._keys)

    def add(self, keys: Tensor, rows: Tensor) -> None:
        """Takes over `rows`, whose keys are unique."""
        if not len(keys):
            return
        rows = rows.to(self.slot)
        held_keys, held_rows = self.get()
        if len(held_keys):
            keys, rows = merged(torch.cat([held_keys, keys]), torch.cat([held_rows, rows]))
        _set_grad(self.slot, rows.as_subclass(_RankShare) if self.beside_replicas else rows)
        self._keys, self._version_given = keys, rows._version

    def replace_with_copy(self) -> None:
        """So that what `get` has given out no longer changes."""
        keys, rows = self.get()
        self.slot.grad = None
        self.add(keys, rows.clone())

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """DDP asks each module, and must not average the slot. A parent lists it all the same."""
        return iter(())

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A gradient is no part of a model's state."""

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """As above."""
