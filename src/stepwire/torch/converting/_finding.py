"""Finds what is to move to the servers, and refuses what would then train differently."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stepwire.torch.converting._matching import Owner, ServerOptimizer, cannot_match, match_dense
from stepwire.torch.modules._embeddings import TableModule
from stepwire.torch.modules._stand_ins import Switch
from stepwire.torch.modules._view import WeightView
from stepwire.torch.training._optimizer import Optimizer
from stepwire.torch.training._parameters import ServerParameters
from stepwire.torch.training._wrappers import COMPILED

Stock = nn.Embedding | nn.EmbeddingBag
Include = Collection[str] | Callable[[str, nn.Module], bool] | None

_LEAVE_OUT = "leave it out of `include`"


@dataclass
class Found:
    """A weight, and every place where a module uses it."""

    name: str
    weight: Tensor
    modules: dict[str, nn.Module]
    configs: list[Any] = field(default_factory=list)  # TorchRec's, if it is in a collection.


@dataclass
class DenseGroup:
    parameters: list[Tensor]
    rule: ServerOptimizer
    frozen: list[Tensor]


def find_owners(model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> dict[Tensor, Owner]:
    """The optimizer and group of each parameter that has one."""
    owners: dict[Tensor, Owner] = {}
    hooked = [
        # TorchRec's own classes only name an optimizer, so a plain one keeps the rate for them.
        each if hasattr(each, "param_groups") else torch.optim.SGD([parameter])
        for parameter in model.parameters()
        for each in getattr(parameter, "_in_backward_optimizers", ())
    ]
    for place, optimizer in enumerate([*optimizers, *hooked]):
        if isinstance(optimizer, Optimizer):
            raise TypeError("the optimizer is stepwire's already; give distribute() the original")
        for group in optimizer.param_groups:
            if "initial_lr" in group:
                raise ValueError(
                    "the optimizer already has a scheduler; create the scheduler afterwards, on "
                    "the optimizer that distribute() returns"
                )
            is_in_backward = place >= len(optimizers)
            for each in group["params"]:
                if isinstance(each, WeightView):
                    raise TypeError("a table's `weight` is no parameter; give module.parameters()")
                # A step in backward leaves no gradient for another optimizer.
                is_second = each in owners and owners[each].is_in_backward == is_in_backward
                owners[each] = Owner(optimizer, group, is_in_backward, is_second)
    return owners


def is_stock(module: nn.Module) -> bool:
    return isinstance(module, Stock) and not isinstance(module, TableModule)


def find_embeddings(model: nn.Module, trained: Collection[Tensor], include: Include) -> list[Found]:
    listed = model.named_modules(remove_duplicate=False)
    places = {
        name.replace(COMPILED, "").removesuffix(COMPILED[:-1]).removesuffix("."): m
        for name, m in listed
    }
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in places.values()):
        raise ValueError("call distribute() first, and wrap the model that it returns in DDP")
    stock = {name: m for name, m in places.items() if isinstance(m, Stock) and is_stock(m)}
    if include is None:
        names = [name for name in stock if any(p in trained for p in stock[name].parameters())]
    elif callable(include):
        names = [name for name, module in stock.items() if include(name, module)]
    else:
        wanted = {include} if isinstance(include, str) else set(include)
        wanted = {name.replace(COMPILED, "") for name in wanted}
        # The name of a collection, or of any other module, stands for the embeddings in it.
        within = {name: {name, *_parents(name)} & wanted for name in stock}
        if unknown := sorted(wanted.difference(*within.values())):
            raise ValueError(f"include has {unknown}, but the model's embeddings are {list(stock)}")
        names = [name for name in stock if within[name]]

    users: dict[Tensor, dict[str, nn.Module]] = {}
    for name, module in places.items():
        for parameter in module.parameters(recurse=False):
            users.setdefault(parameter, {})[name] = module
    found: dict[Tensor, Found] = {}
    for name in names:
        _check_module(name, stock[name])
        weight = stock[name].weight
        if weight not in trained:
            raise cannot_match(name, "being frozen or not in the optimizer", _LEAVE_OUT)
        for other, module in users[weight].items():
            if other not in stock and (type(module) is not nn.Linear or weight.is_meta):
                tie = f"its tie to {other!r}, a {type(module).__name__} that reads every row"
                raise cannot_match(name, tie, f"untie them, or {_LEAVE_OUT}")
            if module._parameters.get("weight") is not weight:
                raise cannot_match(name, f"its other name in {other!r}", "use only `weight`")
            if other in stock:
                _check_module(other, stock[other])
        weight_name = f"{next(iter(users[weight]))}.weight".removeprefix(".")
        found[weight] = Found(weight_name, weight, users[weight])
    if "torchrec" in sys.modules:
        from stepwire.torch.converting._torchrec import checked_configs

        for weight, config in checked_configs(model, found):
            found[weight].configs.append(config)
    return list(found.values())


def _check_module(name: str, module: Stock) -> None:
    by_hand = f"use stepwire.torch.Embedding by hand, or {_LEAVE_OUT}"
    if type(module) not in (nn.Embedding, nn.EmbeddingBag):
        raise cannot_match(name, f"its class {type(module).__name__}", by_hand)
    if (extra := set(module._parameters) ^ {"weight"}) or module._modules:
        what = f"its member {min(extra or module._modules)!r}, as pruning and weight_norm add"
        raise cannot_match(name, what, f"apply that to the module's output, or {_LEAVE_OUT}")
    for attribute, value in vars(module).items():
        if callable(value) and callable(getattr(TableModule, attribute, None)):
            raise cannot_match(name, f"its own {attribute}()", f"use a hook, or {_LEAVE_OUT}")
        if attribute in ("table", "prefetch", "to_torch", "qconfig") and value is not None:
            raise cannot_match(name, f"its attribute {attribute}", f"remove it, or {_LEAVE_OUT}")
    if type(module.weight) is not nn.Parameter or not module.weight.is_floating_point():
        raise cannot_match(name, f"its weight's kind, {module.weight.type()}", _LEAVE_OUT)
    if module.weight._backward_hooks or module.weight._post_accumulate_grad_hooks:
        raise cannot_match(name, "the hooks on its weight", "register them after distribute()")
    if module.max_norm is not None:
        raise cannot_match(name, "max_norm", "apply torch.renorm to the module's output instead")
    if module.scale_grad_by_freq:
        raise cannot_match(name, "scale_grad_by_freq", "use Adagrad, which also slows common ids")


def _parents(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]


def find_dense_groups(
    model: nn.Module, optimizers: list[torch.optim.Optimizer], found: list[Found]
) -> list[DenseGroup]:
    """What each of the optimizers' groups trains besides tables, and how."""
    names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
    taken = {each.weight for each in found}
    taken |= {p for each in model.modules() if isinstance(each, Switch) for p in each.parameters()}
    taken |= {p for each in ServerParameters.of(model) for p in each.parameters}
    sparse = {m.weight for m in model.modules() if is_stock(m) and m.sparse} - taken
    groups = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            own = [each for each in group["params"] if each not in taken]
            for each in (parameters := [each for each in own if each.requires_grad]):
                name = names.get(each, "a parameter outside the model")
                if each in sparse:
                    raise cannot_match(name, "sparse=True", "add it to `include`")
                rule = match_dense(name, Owner(optimizer, group), each)
            if parameters:
                groups.append(DenseGroup(parameters, rule, [p for p in own if not p.requires_grad]))
    return groups
