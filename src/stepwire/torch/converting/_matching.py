"""Finds the server's optimizer that does what one of `torch.optim` does, and its state."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

import stepwire as sw

ServerOptimizer = sw.SGD | sw.Adagrad | sw.RowwiseAdagrad | sw.Adam | sw.AdamW

# An optimizer's keyword is taken over, or only says how PyTorch computes, or must be off.
HONOURED = {
    "lr",
    "eps",
    "betas",
    "weight_decay",
    "decoupled_weight_decay",
    "initial_accumulator_value",
}
WITHOUT_EFFECT = {"foreach", "fused", "capturable", "dampening"}
REFUSED = {
    "momentum": "set it to 0 in this parameter's group, or use torch.optim.SparseAdam",
    "nesterov": "turn it off",
    "lr_decay": "use a scheduler, such as LambdaLR",
    "maximize": "negate the loss",
    "amsgrad": "turn it off",
    "differentiable": "turn it off",
}
_ONLY_BATCH_ROWS = "give sparse_updates=True to move only the rows of each batch"
_KINDS = (optim.SGD, optim.Adagrad, optim.SparseAdam, optim.Adam, optim.AdamW)


class Owner(NamedTuple):
    """What trains a parameter."""

    optimizer: optim.Optimizer
    group: dict[str, Any]
    is_in_backward: bool = False
    has_a_rival: bool = False  # Another optimizer steps the parameter too.


class Recipe(NamedTuple):
    """An optimizer's class and keywords, for one parameter."""

    kind: type
    keywords: dict[str, Any]

    @classmethod
    def of(cls, name: str, owner: Owner) -> "Recipe":
        """A group's other entries are the program's own labels."""
        optimizer = owner.optimizer
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            what = f"the hooks of its {type(optimizer).__name__}"
            raise cannot_match(name, what, "register them on the one that distribute() returns")
        keywords = {key: owner.group.get(key, value) for key, value in optimizer.defaults.items()}
        # Adagrad fills its sums from the constructor's value, whatever a group says.
        if (start := optimizer.defaults.get("initial_accumulator_value")) is not None:
            keywords["initial_accumulator_value"] = start
        return cls(type(optimizer), keywords)


class WarmStart(NamedTuple):
    """The state that an optimizer has built up for a weight."""

    slots: list[Tensor]
    steps: int  # The table takes so many empty ones first, for Adam's correction of bias.


def cannot_match(name: str, what: str, advice: str) -> ValueError:
    return ValueError(f"{name!r} cannot move to the servers, because of {what}; {advice}")


def match_table(name: str, owner: Owner, sparse_updates: bool) -> ServerOptimizer:
    kind, decay = type(owner.optimizer), owner.group.get("weight_decay")
    rule = match(name, Recipe.of(name, owner))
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
    if is_rowwise(type(owner.optimizer)):
        raise cannot_match(name, "RowWiseAdagrad", "use torch.optim.Adagrad for dense parameters")
    return match(name, Recipe.of(name, owner))


def find_warm_start(owner: Owner, weight: Tensor) -> WarmStart | None:
    if weight.is_meta or not (steps := _steps_taken(owner, weight)):
        return None
    state = owner.optimizer.state[weight]
    if "sum" in state:
        return WarmStart([state["sum"]], 0)
    # After so many steps the correction no longer shows in a float32.
    enough = math.ceil(-21 / math.log(max(*map(float, owner.group["betas"]), 0.5)))
    return WarmStart([state["exp_avg"], state["exp_avg_sq"]], min(steps, enough))


def _steps_taken(owner: Owner, parameter: Tensor) -> int:
    return int(torch.as_tensor(owner.optimizer.state.get(parameter, {}).get("step", 0)))


def is_rowwise(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("torchrec.optim.rowwise_adagrad", "RowWiseAdagrad")


def match(name: str, recipe: Recipe) -> ServerOptimizer:
    kind, group = recipe
    if kind not in _KINDS and not is_rowwise(kind):
        raise cannot_match(name, kind.__name__, "use torch.optim.SGD, Adagrad or SparseAdam")
    for option, value in group.items():
        if value and option not in HONOURED | WITHOUT_EFFECT:
            raise cannot_match(name, f"{option}={value}", REFUSED.get(option, "leave it out"))
    lr, decay = float(group["lr"]), float(group.get("weight_decay", 0))
    if kind is optim.SGD:
        return sw.SGD(lr, decay)
    if "betas" in group:
        betas = float(group["betas"][0]), float(group["betas"][1])
        if decay and (kind is optim.AdamW or group.get("decoupled_weight_decay")):
            return sw.AdamW(lr, betas, group["eps"], decay)
        return sw.Adam(lr, betas, group["eps"], decay, late_eps=kind is not optim.SparseAdam)
    start = group.get("initial_accumulator_value", 0)
    if kind is optim.Adagrad:
        return sw.Adagrad(lr, start, group["eps"], decay)
    if start:
        raise cannot_match(name, f"initial_accumulator_value={start}", "leave it at 0")
    return sw.RowwiseAdagrad(lr, group["eps"], decay)
