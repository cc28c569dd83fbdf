"""Moves a model's embeddings onto the servers, in passes. All checks come before any change."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire._runs._binding import Binding
from stepwire._runs._uploading import DenseSource, Source, await_upload, establish
from stepwire.torch.converting._finding import (
    Found,
    Include,
    find_dense_groups,
    find_embeddings,
    find_owners,
)
from stepwire.torch.converting._matching import (
    Owner,
    ServerOptimizer,
    cannot_match,
    find_warm_start,
    match_dense,
    match_table,
)
from stepwire.torch.converting._swapping import swap_modules
from stepwire.torch.converting._tables import bind_tables
from stepwire.torch.converting._uploading import WeightSource
from stepwire.torch.modules._weight import Weight, weights_of
from stepwire.torch.training import _ranks
from stepwire.torch.training._groups import remove_parameters
from stepwire.torch.training._optimizer import Optimizer, Part, tie_weights
from stepwire.torch.training._parameters import ServerParameters, flattened
from stepwire.torch.training._seats import PATIENCE_SECONDS, check_options
from stepwire.torch.training._trainer import Trainer
from stepwire.torch.training._wrappers import Optimizers, listed

_Model = TypeVar("_Model", bound=nn.Module)


def distribute(
    model: _Model,
    optimizer: Optimizers,
    client: sw.Client,
    *,
    include: Include = None,
    dense_on_server: bool = False,
    table_optimizer: sw.StoreOptimizer | None = None,
    table_options: Mapping[str, Mapping[str, Any]] | None = None,
    sparse_updates: bool = False,
    prefix: str = "",
    resume: bool = False,
    rank: int | None = None,
    world: int | None = None,
    **session_options: Any,
) -> tuple[_Model, Optimizer]:
    """Turns the embeddings that `optimizer` trains into tables, changing `model` in place.

    `include` picks some of them, by module name or by a function of name and module. A table is
    named `prefix` plus its weight's name. With `dense_on_server` the servers also train the other
    parameters, so that ranks need no DDP. `table_optimizer` is a plug-in store's own, to train the
    tables in place of `optimizer`. `table_options` has `admission`, `evict_after` and `initializer`
    for tables, by a pattern of their names. `sparse_updates` accepts Adam, AdamW and weight decay,
    which then move only the rows of each batch. The other arguments are those of `Optimizer`.
    """
    optimizers, seat = listed(optimizer), _ranks.rank_and_world(rank, world)
    check_options(*seat, session_options)
    owners = find_owners(model, optimizers)
    found = find_embeddings(model, {each for each in owners if each.requires_grad}, include)
    if not (found or dense_on_server or weights_of(model) or ServerParameters.of(model)):
        raise ValueError(
            "there is no embedding that the optimizer trains, so the model has no table; give "
            "distribute() the trainer's optimizer, also for serving, and freeze modules afterwards"
        )
    rules = [table_optimizer or _rule(each, owners[each.weight], sparse_updates) for each in found]
    bindings = bind_tables(client, prefix, found, rules, table_options or {})
    groups = find_dense_groups(model, optimizers, found) if dense_on_server else []
    trained = _find_taken_over(model, owners, sparse_updates, resume)
    dense = [
        DenseSource(client, f"{prefix}dense.{n}", flattened(each.parameters).numpy(), each.rule)
        for n, each in enumerate(groups, len(ServerParameters.of(model)))
    ]

    for each, binding in zip(found, bindings, strict=True):
        start = None if table_optimizer else find_warm_start(owners[each.weight], each.weight)
        _fill(binding, WeightSource(each.weight, start), seat, resume, session_options)
    for source in dense:
        _fill(source.binding, source, seat, resume, session_options)

    device = _ranks.device_of(model)
    for each, binding in zip(found, bindings, strict=True):
        swap_modules(each, binding, device)
        trained[binding.name] = owner = owners[each.weight]
        if owner.is_in_backward:
            owner.group["lr"] = binding.settings.optimizer.lr
            remove_parameters(owner.optimizer, [each.weight])
    if "torchrec" in sys.modules:
        from stepwire.torch.converting._torchrec import convert_collections

        convert_collections(model)
    for source, group in zip(dense, groups, strict=True):
        ServerParameters(model, source.binding, group.parameters).left_local = group.frozen
        trained[source.binding.name] = owners[group.parameters[0]]
    for local in optimizers:
        remove_parameters(local, [each.weight for each in found])
    joined = _join(model, optimizer, trained, seat, resume, session_options)
    for local in optimizers:
        local.register_step_pre_hook(partial(_refuse_alone, joined._trainer))
    return model, joined


def _rule(found: Found, owner: Owner, sparse_updates: bool) -> ServerOptimizer:
    if owner.has_a_rival:
        raise cannot_match(found.name, "being in two optimizers", "give it to one of them")
    if owner.is_in_backward and found.configs:
        from stepwire.torch.converting._fused import match_fused

        return match_fused(found.name, found.weight, owner)
    return match_table(found.name, owner, sparse_updates)


def _find_taken_over(
    model: nn.Module, owners: dict[Tensor, Owner], sparse_updates: bool, resume: bool
) -> dict[str, Owner]:
    """The owners of what an earlier call has moved to the servers, by the names of its tables."""
    taken: dict[str, Owner] = {}
    parts: list[Part] = [*weights_of(model), *ServerParameters.of(model)]
    for part in parts:
        name, rule = part.name, part.binding.settings.optimizer
        first = part.slot if isinstance(part, Weight) else part.parameters[0]
        is_by_hand = isinstance(part, Weight) and not part.slot.is_converted
        if is_by_hand or first not in owners or isinstance(rule, sw.StoreOptimizer):
            continue
        taken[name] = owner = owners[first]
        if isinstance(part, Weight):
            wanted = match_table(name, owner, sparse_updates)
        else:
            wanted = match_dense(name, owner, first)
        if msgspec.structs.replace(wanted, lr=rule.lr) != rule:
            raise ValueError(
                f"table {name!r} is trained by {rule!r}, and cannot change to {wanted!r}; use the "
                "same optimizer, or copy its rows to a new model with to_torch()"
            )
        if not isinstance(rule, sw.SGD) and part.binding.has_trained and not resume:
            raise ValueError(
                f"table {name!r} has the state that its optimizer has built up, and this one "
                "starts with none; give resume=True to keep it, or convert a copy from to_torch() "
                "under another prefix"
            )
    return taken


def _fill(
    binding: Binding[Any],
    source: Source,
    seat: tuple[int, int],
    resume: bool,
    session_options: dict[str, Any],
) -> None:
    run = _ranks.run_of(binding.name, *seat, session_options)
    if run.rank == 0:
        establish(binding, source, run, resume)
    else:
        await_upload(
            binding, source, run, resume, session_options.get("timeout") or PATIENCE_SECONDS
        )


def _join(
    model: nn.Module,
    dense: Optimizers,
    trained: dict[str, Owner],
    seat: tuple[int, int],
    resume: bool,
    session_options: dict[str, Any],
) -> Optimizer:
    """The result also trains the tables that were built by hand, unless another optimizer does."""
    given = {p for each in listed(dense) for group in each.param_groups for p in group["params"]}
    parts: list[Part] = [
        each
        for each in tie_weights(model)
        if each.name in trained or each.slot in given or each.trainer is None
    ]
    parts += [each for each in ServerParameters.of(model) if each.name in trained]
    joined = Optimizer.__new__(Optimizer)
    joined._set_up(model, dense, parts, seat, resume, session_options)
    for part in parts:
        owner = trained.get(part.name)
        # A store's own optimizer has a rate of its own.
        if owner is not None and not isinstance(part.binding.settings.optimizer, sw.StoreOptimizer):
            joined._groups.share(part.name, owner.optimizer, owner.group)
            if owner.is_in_backward and isinstance(part, Weight):
                joined._trainer.step_in_backward(part)
    joined._list_groups()
    return joined


def _refuse_alone(trainer: Trainer, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    gradients = () if trainer.is_stepping_locally else (w.slot.gradient for w in trainer.weights)
    if any(each.before_backward is None and each.get() is not None for each in gradients):
        raise RuntimeError(
            f"this {type(optimizer).__name__} no longer has the embeddings, which are tables now; "
            "step the optimizer that distribute() returned"
        )
