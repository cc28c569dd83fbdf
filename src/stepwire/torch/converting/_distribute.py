"""Moves a model's embeddings onto the servers, in passes. All checks come before any change."""

import sys
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire.torch.converting._finding import (
    DenseGroup,
    Found,
    Include,
    find_dense_groups,
    find_embeddings,
    find_owners,
)
from stepwire.torch.converting._matching import Owner, find_warm_start, match_dense, match_table
from stepwire.torch.converting._swapping import swap_modules
from stepwire.torch.converting._tables import create_table, options_by_table
from stepwire.torch.converting._uploading import await_upload, take_empty_steps, upload
from stepwire.torch.modules._weight import Weight, weights_of
from stepwire.torch.training import _ranks
from stepwire.torch.training._groups import remove_parameters
from stepwire.torch.training._optimizer import Optimizer, Part, tie_weights
from stepwire.torch.training._parameters import ServerParameters, flattened
from stepwire.torch.training._seats import check_options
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
    rules = [
        table_optimizer or match_table(f.name, owners[f.weight], sparse_updates) for f in found
    ]
    options = options_by_table(model, found, table_options or {})
    groups = find_dense_groups(model, optimizers, found) if dense_on_server else []
    trained = _find_taken_over(model, owners, sparse_updates)
    first_number = len(ServerParameters.of(model))

    # Rank 0 sends its dense values first, so they are there for the ranks that await its rows.
    dense = _create_dense(client, prefix, first_number, groups) if seat[0] == 0 else None
    tables = [
        create_table(client, prefix + each.name, each.weight, rule, own)
        for each, rule, own in zip(found, rules, options, strict=True)
    ]
    first_step = _fill(client, found, tables, owners, seat[0], session_options.get("timeout"))
    dense = _create_dense(client, prefix, first_number, groups) if dense is None else dense

    for each, table in zip(found, tables, strict=True):
        model = swap_modules(model, each, table)
        trained[table.name] = owners[each.weight]
    if "torchrec" in sys.modules:
        from stepwire.torch.converting._torchrec import convert_collections

        convert_collections(model)
    for array, group in zip(dense, groups, strict=True):
        ServerParameters(model, array, group.parameters).left_local = group.frozen
        trained[array.name] = owners[group.parameters[0]]
    for local in optimizers:
        remove_parameters(local, [each.weight for each in found])
    joined = _join(model, optimizer, trained, seat, session_options)
    joined._trainer.first_step = first_step
    for local in optimizers:
        local.register_step_pre_hook(partial(_refuse_alone, joined._trainer))
    return model, joined


def _find_taken_over(
    model: nn.Module, owners: dict[Tensor, Owner], sparse_updates: bool
) -> dict[str, Owner]:
    """The owners of what an earlier call has moved to the servers, by the names of its tables."""
    taken: dict[str, Owner] = {}
    parts: list[Part] = [*weights_of(model), *ServerParameters.of(model)]
    for part in parts:
        name, rule = part.table.name, part.table.optimizer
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
        if not isinstance(rule, sw.SGD) and part.table.step:
            warnings.warn(
                f"table {name!r} keeps the state that its optimizer has built up, though this one "
                "starts with none; to reset it, assign the table its own rows",
                stacklevel=3,
            )
    return taken


def _create_dense(
    client: sw.Client, prefix: str, first_number: int, groups: list[DenseGroup]
) -> list[sw.Dense]:
    return [
        client.dense(f"{prefix}dense.{n}", flattened(each.parameters).numpy(), optimizer=each.rule)
        for n, each in enumerate(groups, first_number)
    ]


def _fill(
    client: sw.Client,
    found: list[Found],
    tables: list[sw.Table],
    owners: dict[Tensor, Owner],
    rank: int,
    timeout: float | None,
) -> int:
    """Returns the step at which the tables start."""
    starts = {
        table: start
        for each, table in zip(found, tables, strict=True)
        if not isinstance(table.optimizer, sw.StoreOptimizer)
        if (start := find_warm_start(owners[each.weight], each.weight))
    }
    first_step = max((start.steps for start in starts.values()), default=0)
    if rank == 0:
        take_empty_steps(client, {table: start.steps for table, start in starts.items()})
    for each, table in zip(found, tables, strict=True):
        if rank == 0:
            upload(table, each.weight, starts[table].slots if table in starts else (), first_step)
        else:
            await_upload(table, each.weight, timeout, first_step)
    return first_step


def _join(
    model: nn.Module,
    dense: Optimizers,
    trained: dict[str, Owner],
    seat: tuple[int, int],
    session_options: dict[str, Any],
) -> Optimizer:
    """The result also trains the tables that were built by hand, unless another optimizer does."""
    given = {p for each in listed(dense) for group in each.param_groups for p in group["params"]}
    parts: list[Part] = [
        each
        for each in tie_weights(model)
        if each.table.name in trained or each.slot in given or each.trainer is None
    ]
    parts += [each for each in ServerParameters.of(model) if each.table.name in trained]
    joined = Optimizer.__new__(Optimizer)
    joined._set_up(model, dense, parts, seat, session_options)
    for part in parts:
        owner = trained.get(part.table.name)
        # A store's own optimizer has a rate of its own.
        if owner is not None and not isinstance(part.table.optimizer, sw.StoreOptimizer):
            joined._groups.share(part.table.name, owner.optimizer, owner.group)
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
