"""Finds the server's optimizer that does what one of `torch.optim` does."""

from typing import Any

import torch
from torch import Tensor, optim

import stepwire as sw

ServerOptimizer = sw.SGD | sw.Adagrad | sw.Adam

_DECAY = (
    "set it to 0 in this parameter's group, and penalise the batch's rows in the loss, or build "
    "the table with stepwire.GroupAdagrad or GroupAdam and their l2"
)
_ADVICE = {
    "momentum": "set it to 0 in this parameter's group, or use torch.optim.SparseAdam",
    "weight_decay": _DECAY,
    "lr_decay": "use a scheduler, such as LambdaLR",
    "maximize": "negate the loss",
    "amsgrad": "turn it off",
}


def cannot_match(name: str, what: str, advice: str) -> ValueError:
    return ValueError(f"{name!r} cannot move to the servers, because of {what}; {advice}")


def match_optimizer(
    name: str, optimizer: optim.Optimizer, group: dict[str, Any], parameter: Tensor, by_rows: bool
) -> ServerOptimizer:
    """`by_rows`: whether a step carries only some of the parameter's rows."""
    kind = type(optimizer)
    if kind in (optim.Adam, optim.AdamW) and by_rows:
        raise cannot_match(
            name,
            f"{kind.__name__}, which moves every row in every step",
            "give it to torch.optim.SparseAdam, and pass both optimizers in a list",
        )
    if kind not in (optim.SGD, optim.Adagrad, optim.SparseAdam, optim.Adam, optim.AdamW):
        raise cannot_match(name, kind.__name__, "use torch.optim.SGD, Adagrad or SparseAdam")
    for option, advice in _ADVICE.items():
        if group.get(option):
            raise cannot_match(name, f"{option}={group[option]}", advice)
    if torch.as_tensor(optimizer.state.get(parameter, {}).get("step", 0)) > 0:
        raise cannot_match(
            name, f"the state that {kind.__name__} has built up", "distribute before training"
        )
    lr = float(group["lr"])
    if kind is optim.SGD:
        return sw.SGD(lr)
    if kind is optim.Adagrad:
        # Adagrad fills its sums from the constructor's value, whatever a group says.
        return sw.Adagrad(lr, optimizer.defaults["initial_accumulator_value"], group["eps"])
    return sw.Adam(lr, (float(group["betas"][0]), float(group["betas"][1])), group["eps"])
