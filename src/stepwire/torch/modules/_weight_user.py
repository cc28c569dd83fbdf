"""What every module on a table has: its `weight`, and its part of the model's state."""

from collections import OrderedDict
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire._runs._versions import check_version
from stepwire.torch.modules._tracing import (
    cannot_trace,
    check_not_traced,
    refuse_quantizing,
    uncompiled,
)
from stepwire.torch.modules._view import Excerpt, view_of
from stepwire.torch.modules._weight import Weight

VERSION_KEY = "_remote.version"


class RowlessState(OrderedDict[str, Any]):
    """As the destination of `state_dict()`, it gets the version of each table, and no rows."""

    has_versions = True


class WeightUser(nn.Module):
    _remote: Weight

    @property
    def table(self) -> sw.Table:
        return self._remote.table

    @uncompiled
    def _view(self) -> Tensor:
        check_not_traced(self._remote.name)
        if why := self._remote.why_unbounded():
            raise AttributeError(self._remote.no_weight(why))
        return view_of(self._remote)

    def __getattr__(self, name: str) -> Any:
        return self._view() if name == "weight" else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if isinstance(value, Excerpt) and value.pulled.weight is self._remote:
                view_of(self._remote).data = value  # This follows `module.weight *= 2`.
                return
            raise AttributeError(
                f"the weight is table {self._remote.name!r}, on the servers; tie or replace it "
                "before distribute(), build both modules on one table, or copy into its `data`"
            )
        if name == "qconfig":
            refuse_quantizing(self._remote.name)
        if name in ("max_norm", "scale_grad_by_freq") and value:
            raise AttributeError(f"a table has no {name}; apply it to the module's output instead")
        super().__setattr__(name, value)
        if name == "_remote":  # A forward reads `_remote` often, and a submodule is slow to find.
            vars(self)[name] = value

    def __prepare_scriptable__(self) -> NoReturn:
        raise cannot_trace(self._remote.name)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not getattr(destination, "has_versions", True):
            return
        weight = self._remote
        check_not_traced(weight.name)
        weight.check_current()
        if weight.trainer is not None:
            weight.trainer.settle()
        if not isinstance(destination, RowlessState) and weight.is_whole():
            view = view_of(weight)
            destination[f"{prefix}weight"] = view if keep_vars else view.data.pull()
        else:
            # A tensor survives the copies, casts and files that states go through.
            text = list(weight.table.version.encode())
            destination[prefix + VERSION_KEY] = torch.tensor(text, dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        weight, key = self._remote, f"{prefix}weight"
        if weight.trainer is not None:
            weight.trainer.settle()
        if key in state:
            self._load_rows(key, state.pop(key))
        elif (version := state.get(prefix + VERSION_KEY)) is not None:
            text = bytes(version.to(torch.uint8).tolist()).decode(errors="replace")
            check_version(weight.table, text)
        elif weight.is_whole():
            missing.append(key)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def _load_rows(self, key: str, rows: Tensor) -> None:
        weight = self._remote
        if not weight.is_whole():  # With strict=False, an unexpected key would pass in silence.
            raise RuntimeError(
                f"the state has {key}, but table {weight.name!r} has no bound on its ids; load it "
                "before distribute(), or take it out and give it to module.table.assign()"
            )
        if rows.shape != (shape := (weight.size, weight.dim)):
            raise RuntimeError(
                f"the state's {key} has shape {tuple(rows.shape)}, and the weight of table "
                f"{weight.name!r} has {shape}; load it into a model of its own size"
            )
        dtype = weight.switcher.tensor.dtype
        weight.write(np.arange(len(rows)), rows.detach().to(dtype, copy=True))
