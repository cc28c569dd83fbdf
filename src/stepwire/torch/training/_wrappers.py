"""Finds the models and optimizers inside the wrappers of PyTorch and TorchRec."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

COMPILED = "_orig_mod."  # torch.compile puts this into the names of parameters.
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP and `torch.compile`."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := model._modules.get(COMPILED[:-1])) is not None:
            model = inner
        else:
            return model


def listed(optimizers: Optimizers | None) -> list[torch.optim.Optimizer]:
    return [each for each in _walk(optimizers) if not _is_keyed(each, "KeyedOptimizer")]


def has_keyed_wrapper(optimizers: Optimizers | None) -> bool:
    """The zero_grad() of TorchRec's wrapper always sets gradients to None."""
    return any(_is_keyed(each, "KeyedOptimizerWrapper") for each in _walk(optimizers))


def _is_keyed(optimizer: object, kind: str) -> bool:
    module = sys.modules.get("torchrec.optim.keyed")
    return module is not None and isinstance(optimizer, getattr(module, kind))


def _walk(optimizers: Optimizers | None) -> Iterator[torch.optim.Optimizer]:
    each: Any
    for each in [optimizers] if isinstance(optimizers, torch.optim.Optimizer) else optimizers or ():
        if not isinstance(each, torch.optim.Optimizer):
            raise TypeError("expected a torch.optim.Optimizer, or a list of them")
        yield each
        if _is_keyed(each, "CombinedOptimizer"):
            yield from _walk([inner for _, inner in each.optimizers])  # type: ignore[attr-defined]
        elif _is_keyed(each, "KeyedOptimizerWrapper"):
            yield from _walk(each._optimizer)  # type: ignore[attr-defined]
        elif _is_keyed(each, "KeyedOptimizer") and each.param_groups:
            raise ValueError(
                f"{type(each).__name__} would not reach the tables from inside stepwire's "
                "optimizer; give the optimizer that it wraps, and wrap the one that you get back"
            )
