"""Turns plain modules into ones on tables, and back.

A module stays the same object, so its hooks, its attributes and any reference to it still hold.
"""

import copy
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils._pytree import tree_leaves

import stepwire as sw
from stepwire._runs._binding import Binding
from stepwire.torch.converting._finding import Found
from stepwire.torch.modules._embeddings import Embedding, EmbeddingBag, TableModule
from stepwire.torch.modules._gradient import name_of, on_host
from stepwire.torch.modules._reading import Reader
from stepwire.torch.modules._view import NEEDS_NO_ROWS, OF_THE_OBJECT
from stepwire.torch.modules._weight import Weight
from stepwire.torch.modules._weight_user import WeightUser


class _PicklesAsPlain(WeightUser):
    """A file gets the plain module, whose parameter is the pickle of the weight."""

    def __init_subclass__(cls) -> None:
        # Another process would train a copy, where PyTorch has it share the memory.
        ForkingPickler.register(cls, lambda module: module._remote.binding.__reduce__())

    def __reduce_ex__(self, protocol: object) -> Any:
        fields = self.__getstate__()  # type: ignore[no-untyped-call]
        del fields["_remote"], fields["_reader"]
        fields["_modules"] = {k: v for k, v in self._modules.items() if k != "_remote"}
        fields["_parameters"] = {"weight": self._remote, **self._parameters}
        return object.__new__, (PLAIN[type(self)],), fields

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(self.__getstate__())  # type: ignore[no-untyped-call]
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(twin).copy(), memo))
        return twin


class _Converted(_PicklesAsPlain, TableModule):
    def _clear_padding(self, row: NDArray[np.float32]) -> None:
        self._remote.clear_if_absent(int(self.padding_idx or 0), row)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("_remote", "padding_idx") and self.padding_idx is not None:
            self._remote.padding.add(int(self.padding_idx))


class ConvertedEmbedding(_Converted, Embedding, nn.Embedding):  # type: ignore[misc]
    pass


class ConvertedEmbeddingBag(_Converted, EmbeddingBag, nn.EmbeddingBag):  # type: ignore[misc]
    pass


class TiedLinear(_PicklesAsPlain, nn.Linear):
    """An output layer that shares an embedding's weight."""


CONVERTED: dict[type[nn.Module], type[WeightUser]] = {
    nn.Embedding: ConvertedEmbedding,
    nn.EmbeddingBag: ConvertedEmbeddingBag,
    nn.Linear: TiedLinear,
}
PLAIN = {converted: plain for plain, converted in CONVERTED.items()}


def swap_modules(found: Found, binding: Binding[sw.Table], device: torch.device) -> Weight:
    """A table from `meta` goes to `device`, where the rest of the model is."""
    old = found.weight
    weight = Weight(binding).to(device if old.is_meta else old.device).to(old.dtype)
    weight.size, weight.slot.is_converted = None if old.is_meta else len(old), True
    if old.grad is not None and not old.is_meta:
        rows = on_host(old.grad.to_dense()).numpy()
        weight.slot.gradient.record((np.flatnonzero(kept := rows.any(1)), rows[kept]), weight.slot)
    refusal = RuntimeError(
        f"the program uses the weight that distribute() has replaced by table {binding.name!r}; "
        "get `weight` or parameters() from the module again, after distribute()"
    )
    old.register_hook(partial(_raise, refusal))  # type: ignore[no-untyped-call]
    old.__class__, vars(old)["refusal"] = _Replaced, refusal
    module: Any
    for module in set(found.modules.values()):
        del module._parameters["weight"]
        module.__class__ = CONVERTED[type(module)]
        module._reader, module._remote = Reader(), weight
    return weight


def _raise(refusal: RuntimeError, *_: object) -> NoReturn:
    raise copy.copy(refusal)


class _Replaced(nn.Parameter):
    """The old weight, which a program may still hold, has values that no longer change."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) not in NEEDS_NO_ROWS | OF_THE_OBJECT:
            _raise(vars(next(a for a in tree_leaves((args, kwargs)) if type(a) is cls))["refusal"])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})
