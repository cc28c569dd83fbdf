"""Finds the server's optimizer that does what one of `torch.optim` does, and its state."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

import stepwire as sw

ServerOptimizer = sw.SGD | sw.Adagrad | sw.RowwiseAdagrad | sw.Adam | sw.AdamW

_ADVICE = {
    "momentum": "set it to 0 in this parameter's group, or use torch.optim.SparseAdam",
    "lr_decay": "use a scheduler, such as LambdaLR",
    "maximize": "negate the loss",
    "amsgrad": "turn it off",
}
_ONLY_BATCH_ROWS = "give sparse_updates=True to move only the rows of each batch"
_KINDS = (optim.SGD, optim.Adagrad, optim.SparseAdam, optim.Adam, optim.AdamW)


class Owner(NamedTuple):
    """What trains a parameter."""

    optimizer: optim.Optimizer
    group: dict[str, Any]
    is_in_backward: bool = False
    has_a_rival: bool = False  # Another optimizer steps the parameter too.


class WarmStart(NamedTuple):
    """The state that an optimizer has built up for a weight."""

    slots: list[Tensor]
    steps: int  # The table takes so many empty ones first, for Adam's correction of bias.


def cannot_match(name: str, what: str, advice: str) -> ValueError:
    return ValueError(f"{name!r} cannot move to the servers, because of {what}; {advice}")


def match_table(name: str, owner: Owner, sparse_updates: bool) -> ServerOptimizer:
    kind, decay = type(owner.optimizer), owner.group.get("weight_decay")
    rule = _match(name, owner)
    if owner.has_a_rival:
        raise cannot_match(name, "being in two optimizers", "give it to one of them")
    if kind in (optim.Adam, optim.AdamW) and not sparse_updates:
        raise cannot_match(
            name,
            f"{kind.__name__}, which moves every row in every step",
            f"{_ONLY_BATCH_ROWS}, as torch.optim.SparseAdam does",
        )
    if decay and not sparse_updates:
        what = f"weight_decay={decay}, which moves every row in every step"
        raise cannot_match(name, what, f"{_ONLY_BATCH_ROWS}, or set it to 0 in this group")
    return rule


def match_dense(name: str, owner: Owner, parameter: Tensor) -> ServerOptimizer:
    if _steps_taken(owner, parameter):
        what = f"the state that {type(owner.optimizer).__name__} has built up"
        raise cannot_match(name, what, "distribute before training, or without dense_on_server")
    if _is_rowwise(owner.optimizer):
        raise cannot_match(name, "RowWiseAdagrad", "use torch.optim.Adagrad for dense parameters")
    return _match(name, owner)


def find_warm_start(owner: Owner, weight: Tensor) -> WarmStart | None:
    if not (steps := _steps_taken(owner, weight)):
        return None
    state = owner.optimizer.state[weight]
    if "sum" in state:
        return WarmStart([state["sum"]], 0)
    # After so many steps the correction no longer shows in a float32.
    enough = math.ceil(-21 / math.log(max(*map(float, owner.group["betas"]), 0.5)))
    return WarmStart([state["exp_avg"], state["exp_avg_sq"]], min(steps, enough))


def _steps_taken(owner: Owner, parameter: Tensor) -> int:
    return int(torch.as_tensor(owner.optimizer.state.get(parameter, {}).get("step", 0)))


def _is_rowwise(optimizer: optim.Optimizer) -> bool:
    kind = type(optimizer)
    return (kind.__module__, kind.__name__) == ("torchrec.optim.rowwise_adagrad", "RowWiseAdagrad")


def _match(name: str, owner: Owner) -> ServerOptimizer:
    optimizer, group, kind = owner.optimizer, owner.group, type(owner.optimizer)
    if kind not in _KINDS and not _is_rowwise(optimizer):
        raise cannot_match(name, kind.__name__, "use torch.optim.SGD, Adagrad or SparseAdam")
    for option, advice in _ADVICE.items():
        if group.get(option):
            raise cannot_match(name, f"{option}={group[option]}", advice)
    lr, decay = float(group["lr"]), float(group.get("weight_decay", 0))
    if kind is optim.SGD:
        return sw.SGD(lr, decay)
    if "betas" in group:
        betas = float(group["betas"][0]), float(group["betas"][1])
        is_decoupled = decay and (kind is optim.AdamW or group.get("decoupled_weight_decay"))
        return (sw.AdamW if is_decoupled else sw.Adam)(lr, betas, group["eps"], decay)
    # Adagrad fills its sums from the constructor's value, whatever a group says.
    start = optimizer.defaults["initial_accumulator_value"]
    if kind is optim.Adagrad:
        return sw.Adagrad(lr, start, group["eps"], decay)
    if start:
        raise cannot_match(name, f"initial_accumulator_value={start}", "leave it at 0")
    return sw.RowwiseAdagrad(lr, group["eps"], decay)
