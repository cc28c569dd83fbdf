"""The optimizer's saved state."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import stepwire as sw
from stepwire.torch.training._groups import Groups


class SavedState(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise KeyError(
            f"the state_dict of stepwire's optimizer has no {key!r}, and no rows, so "
            "torch.distributed.checkpoint cannot save it; use stepwire.torch.Checkpoints"
        )

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # torch.load trusts that class.


def saved_state(
    dense: list[torch.optim.Optimizer],
    tables: Sequence[sw.Table | sw.Dense],
    groups: Groups,
    wrappers: dict[str, Any],
) -> SavedState:
    def described(table: sw.Table | sw.Dense) -> dict[str, Any]:
        group = groups.of_table[table.name]
        return {"step": table.step, "group": {key: group[key] for key in group if key != "params"}}

    state = SavedState(
        dense=[optimizer.state_dict() for optimizer in dense],
        tables={table.name: described(table) for table in tables},
    )
    if wrappers:
        state["wrappers"] = wrappers
    return state


def check_state(
    state: dict[str, Any], dense: int, tables: Sequence[sw.Table | sw.Dense], is_synchronous: bool
) -> None:
    if "tables" not in state:
        raise ValueError("the state is a plain optimizer's; load it into that before distribute()")
    saved, names = state["tables"], [table.name for table in tables]
    if sorted(saved) != sorted(names) or len(state["dense"]) != dense:
        raise ValueError(
            f"this optimizer has the tables {names} and {dense} dense optimizer(s), and the state "
            f"has {list(saved)} and {len(state['dense'])}"
        )
    for table in tables:
        now, then = table.step, saved[table.name]["step"]
        # Outside Sync, other ranks move the clock at any time.
        if now < then or (now > then and is_synchronous):
            raise sw.StepwireError(
                "step_mismatch",
                f"table {table.name!r} is at step {now}, but the optimizer's state was saved at "
                f"step {then}. It has no slots, so save the tables with it and load them first, "
                "as stepwire.torch.Checkpoints does",
            )


def load_state(
    state: dict[str, Any],
    dense: list[torch.optim.Optimizer],
    groups: Groups,
    named: dict[str, Tensor],
) -> dict[Tensor, Any]:
    """Returns the state of the wrappers, by their parameters."""
    wrappers = state.get("wrappers", {})
    if missing := wrappers.keys() - named.keys():
        raise ValueError(
            f"the state has {min(missing)!r}; wrap the optimizer as before, and then load"
        )
    for optimizer, own in zip(dense, state["dense"], strict=True):
        optimizer.load_state_dict(own)
    for name, group in groups.of_table.items():
        group.update(copy.deepcopy(state["tables"][name]["group"]))
    return {named[name]: copy.deepcopy(each) for name, each in wrappers.items()}
