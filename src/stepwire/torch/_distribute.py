"""Moves a model's embeddings onto the servers, in passes. All checks come before any change."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire.torch import _ranks
from stepwire.torch._embeddings import Embedding, EmbeddingBag, TableModule
from stepwire.torch._matching import ServerOptimizer, cannot_match, match_optimizer
from stepwire.torch._optimizer import Optimizer, Optimizers, listed, remove_parameters
from stepwire.torch._parameters import ServerParameters, flattened
from stepwire.torch._seats import PATIENCE_SECONDS, check_options
from stepwire.torch._weight import Weight, on_host

_Model = TypeVar("_Model", bound=nn.Module)
_Stock = nn.Embedding | nn.EmbeddingBag
_Include = Collection[str] | Callable[[str, nn.Module], bool] | None
_Owners = dict[Tensor, tuple[torch.optim.Optimizer, dict[str, Any]]]

_UPLOAD_FLOATS = 1 << 22  # At once, so that a weight on a GPU is never copied whole.
_UPLOAD_POLL_SECONDS = 0.05
_LEAVE_OUT = "leave it out of `include`"


@dataclass
class Found:
    """A weight, and every place where an embedding module uses it."""

    name: str
    weight: Tensor
    modules: dict[str, _Stock]


def distribute(
    model: _Model,
    optimizer: Optimizers,
    client: sw.Client,
    *,
    include: _Include = None,
    dense_on_server: bool = False,
    prefix: str = "",
    rank: int | None = None,
    world: int | None = None,
    **session_options: Any,
) -> tuple[_Model, Optimizer]:
    """Turns the embeddings that `optimizer` trains into tables, changing `model` in place.

    `include` picks some of them, by module name or by a function of name and module. A table is
    named `prefix` plus its weight's name. With `dense_on_server` the servers also train the other
    parameters, so that ranks need no DDP. The other arguments are those of `Optimizer`.
    """
    optimizers, (rank, world) = listed(optimizer), _ranks.rank_and_world(rank, world)
    check_options(rank, world, session_options)
    owners = find_owners(optimizers)
    found = find_embeddings(model, owners, include)
    rules = [match_optimizer(each.name, *owners[each.weight], each.weight, True) for each in found]
    groups = find_dense_groups(model, optimizers, found) if dense_on_server else []

    # Rank 0 sends its dense values first, so they are there for the ranks that await its rows.
    dense = create_dense(client, prefix, groups) if rank == 0 else None
    tables = [create_table(client, prefix, *pair) for pair in zip(found, rules, strict=True)]
    for each, table in zip(found, tables, strict=True):
        if rank == 0:
            upload(table, each.weight)
        else:
            await_upload(table, each.weight, session_options.get("timeout"))
    dense = create_dense(client, prefix, groups) if dense is None else dense

    for each, table in zip(found, tables, strict=True):
        model = swap_modules(model, each, table)
    for array, (parameters, _) in zip(dense, groups, strict=True):
        ServerParameters(model, array, parameters)
    for local in optimizers:
        remove_parameters(local, [each.weight for each in found])
    joined = Optimizer(model, optimizers, rank=rank, world=world, **session_options)
    weights = [each.weight for each in found] + [parameters[0] for parameters, _ in groups]
    names = [each.name for each in tables] + [each.name for each in dense]
    for name, weight in zip(names, weights, strict=True):
        local, group = owners[weight]
        joined._share_group(name, local, [each is group for each in local.param_groups].index(True))
    return model, joined


def find_owners(optimizers: list[torch.optim.Optimizer]) -> _Owners:
    """The optimizer and group of each parameter that is trained."""
    owners: _Owners = {}
    for optimizer in optimizers:
        if isinstance(optimizer, Optimizer):
            raise TypeError("the optimizer is stepwire's already; give distribute() the original")
        for group in optimizer.param_groups:
            if "initial_lr" in group:
                raise ValueError(
                    "the optimizer already has a scheduler; create the scheduler afterwards, on "
                    "the optimizer that distribute() returns"
                )
            owners |= {each: (optimizer, group) for each in group["params"] if each.requires_grad}
    return owners


def find_embeddings(
    model: nn.Module, trained: Collection[Tensor], include: _Include
) -> list[Found]:
    places = dict(model.named_modules(remove_duplicate=False))
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in places.values()):
        raise ValueError("call distribute() first, and wrap the model that it returns in DDP")
    stock = {name: module for name, module in places.items() if isinstance(module, _Stock)}
    if include is None:
        names = [name for name in stock if any(p in trained for p in stock[name].parameters())]
    elif callable(include):
        names = [name for name, module in stock.items() if include(name, module)]
    else:
        wanted = {include} if isinstance(include, str) else set(include)
        if unknown := sorted(wanted - stock.keys()):
            raise ValueError(f"include has {unknown}, but the model's embeddings are {list(stock)}")
        names = [name for name in stock if name in wanted]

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
            if other not in stock:
                tie = f"its tie to {other!r}, a {type(module).__name__} that reads every row"
                raise cannot_match(name, tie, f"untie them, or {_LEAVE_OUT}")
            _check_module(other, stock[other])
        weight_name = f"{next(iter(users[weight]))}.weight".removeprefix(".")
        found[weight] = Found(weight_name, weight, {each: stock[each] for each in users[weight]})
    return list(found.values())


def _check_module(name: str, module: _Stock) -> None:
    by_hand = f"use stepwire.torch.Embedding by hand, or {_LEAVE_OUT}"
    if type(module) not in (nn.Embedding, nn.EmbeddingBag):
        raise cannot_match(name, f"its class {type(module).__name__}", by_hand)
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
        raise cannot_match(name, "its hooks", "register them after distribute()")
    if module.max_norm is not None:
        raise cannot_match(name, "max_norm", "apply torch.renorm to the module's output instead")
    if module.scale_grad_by_freq:
        raise cannot_match(name, "scale_grad_by_freq", "use Adagrad, which also slows common ids")


def find_dense_groups(
    model: nn.Module, optimizers: list[torch.optim.Optimizer], found: list[Found]
) -> list[tuple[list[Tensor], ServerOptimizer]]:
    """What each of the optimizers' groups trains besides tables, and how."""
    names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
    taken = {each.weight for each in found}
    taken |= {p for each in model.modules() if isinstance(each, Weight) for p in each.parameters()}
    sparse = {m.weight for m in model.modules() if isinstance(m, _Stock) and m.sparse} - taken
    groups = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters = [p for p in group["params"] if p.requires_grad and p not in taken]
            for each in parameters:
                name = names.get(each, "a parameter outside the model")
                if each in sparse:
                    raise cannot_match(name, "sparse=True", "add it to `include`")
                rule = match_optimizer(name, optimizer, group, each, by_rows=False)
            if parameters:
                groups.append((parameters, rule))
    return groups


def create_dense(
    client: sw.Client, prefix: str, groups: list[tuple[list[Tensor], ServerOptimizer]]
) -> list[sw.Dense]:
    return [
        client.dense(f"{prefix}dense.{place}", flattened(parameters).numpy(), optimizer=rule)
        for place, (parameters, rule) in enumerate(groups)
    ]


def create_table(client: sw.Client, prefix: str, found: Found, rule: ServerOptimizer) -> sw.Table:
    return client.table(prefix + found.name, found.weight.shape[1], optimizer=rule)


def _is_filled(table: sw.Table, weight: Tensor) -> bool:
    return weight.is_meta or table.step > 0 or len(table) >= len(weight)


def upload(table: sw.Table, weight: Tensor) -> None:
    """Never over a row that is there, and not at all once the table has been trained."""
    if _is_filled(table, weight):
        return
    absent = np.ones(len(weight), bool)
    for keys, _ in table.batches():
        absent[keys[keys < len(weight)]] = False
    at_once = max(1, _UPLOAD_FLOATS // table.dim)
    for start in range(0, len(weight), at_once):
        places = np.flatnonzero(absent[start : start + at_once])
        rows = on_host(weight.detach()[start : start + at_once]).numpy()
        table.assign(start + places, rows[places])


def await_upload(table: sw.Table, weight: Tensor, timeout: float | None) -> None:
    """Ranks start from different random weights, so only rank 0 uploads."""
    patience = PATIENCE_SECONDS if timeout is None else timeout
    seen, deadline = -1, 0.0
    while not _is_filled(table, weight):
        if (rows := len(table)) > seen:
            seen, deadline = rows, time.monotonic() + patience
        elif time.monotonic() > deadline:
            failure = sw.StepTimeout(
                "timeout",
                f"table {table.name!r} has had {rows:,} of its {len(weight):,} rows for "
                f"{patience:g} s; rank 0 uploads them, so check that it calls distribute() too",
            )
            failure.missing = [0]
            raise failure
        time.sleep(_UPLOAD_POLL_SECONDS)


def swap_modules(model: Any, found: Found, table: sw.Table) -> Any:
    """Returns the model, which is a new object only if it was itself the embedding."""
    weight = Weight(table).to("cpu" if found.weight.is_meta else found.weight.device)
    weight.to(found.weight.dtype)
    found.weight.register_hook(partial(_refuse_old_weight, table.name))  # type: ignore[no-untyped-call]
    swapped: dict[nn.Module, TableModule] = {}
    for name, old in found.modules.items():
        if old not in swapped:
            swapped[old] = new = _counterpart(old, table)
            new._remote, new._padding_is_stored = weight, not found.weight.is_meta
            new.num_embeddings = old.num_embeddings  # type: ignore[assignment]
            new.train(old.training)
        if not name:
            return swapped[old]
        parent, _, child = name.rpartition(".")
        model.get_submodule(parent).add_module(child, swapped[old])
    return model


def _refuse_old_weight(table: str, _: Tensor) -> NoReturn:
    raise RuntimeError(
        f"the loss uses the weight that distribute() has replaced by table {table!r}, which would "
        "never be trained; get the module from the model again, after distribute()"
    )


def _counterpart(old: _Stock, table: sw.Table) -> TableModule:
    if isinstance(old, nn.Embedding):
        return Embedding(table, padding_idx=old.padding_idx)
    return EmbeddingBag(
        table,
        mode=old.mode,
        include_last_offset=old.include_last_offset,
        padding_idx=old.padding_idx,
    )
