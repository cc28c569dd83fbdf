"""Fits a checkpoint to a job as it is now, and lists whatever does not fit."""

from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor, nn

import stepwire as sw
from stepwire._runs._restoring import Restored, as_saved, rearranged, saved_tables
from stepwire.torch.checkpoints._directory import shares_in
from stepwire.torch.checkpoints._job import Job, read_files, without_wrappers
from stepwire.torch.modules._weight_user import VERSION_KEY, RowlessState
from stepwire.torch.training._groups import FIXED
from stepwire.torch.training._parameters import ServerParameters, flattened
from stepwire.torch.training._wrappers import COMPILED


class Fitted(NamedTuple):
    """What every rank loads."""

    model: OrderedDict[str, Any]
    optimizers: list[dict[str, Any]]
    tables: list[str]
    random: list[Any]
    extra: Any


class Fitting:
    def __init__(self, job: Job, folder: Path, keeps_imports: bool) -> None:
        self._job, self._layout, self._keeps_imports = job, job.layout(), keeps_imports
        model, self._training = read_files(folder)
        self._saved = saved_tables(shares_in(folder))
        self.is_from_0_2_0 = "layout" not in self._training
        self._states = [self._training["optimizer"], *self._training.get("others", ())]
        self.differences: list[str] = []
        self.tables: dict[str, Restored] = {}
        self._model = self._fit_model(without_wrappers(model))
        self._saved_layout = self._training.get("layout") or self._layout_of_0_2_0()
        self._check_none_has_moved(without_wrappers(model))
        self._follow_prefix()
        self._fit_tables()
        optimizers = self._fit_optimizers()
        self.fitted = Fitted(
            self._model,
            optimizers,
            list(self.tables),
            self._training.get("random", []),
            self._training["extra"],
        )

    def _fit_model(self, saved: OrderedDict[str, Any]) -> OrderedDict[str, Any]:
        ours, fitted = self._own_state(), OrderedDict[str, Any]()
        keys = {key.replace(COMPILED, ""): key for key in ours}
        for name in (each for each in saved if each not in keys and not each.endswith(VERSION_KEY)):
            self.differences.append(f"the model has no {name!r}")
        for name, key in keys.items():
            if name not in saved:
                self.differences.append(f"{name!r} is new")
            elif (shapes := (_shape(ours[key]), _shape(saved[name])))[0] not in (None, shapes[1]):
                self.differences.append(f"{name!r} has shape {shapes[0]}, not {shapes[1]}")
            else:
                fitted[key] = saved[name]
        modules = (name for name, _ in self._job.model.named_modules(remove_duplicate=False))
        # The steps that 0.2.0 put beside each table are left out, since tables are checked below.
        known = saved._metadata  # type: ignore[attr-defined]
        fitted._metadata = {  # type: ignore[attr-defined]
            name: known.get(f"{name}.".replace(COMPILED, "")[:-1], {})
            for name in modules
            if not name.endswith("_remote")
        }
        return fitted

    def _own_state(self) -> dict[str, Any]:
        """The tables may be broken, so this asks them nothing."""
        (state := RowlessState()).has_versions = False
        arrays = ServerParameters.of(self._job.model)
        try:
            for each in arrays:
                each.is_being_restored = True
            self._job.model.state_dict(destination=state)
        finally:
            for each in arrays:
                each.is_being_restored = False
        return state

    def _layout_of_0_2_0(self) -> dict[str, Any]:
        """Its checkpoints name no parameter, so their places are known only in an equal model."""
        local = [each for state in self._states for each in state["dense"]]
        sizes = [[len(group["params"]) for group in each["param_groups"]] for each in local]
        ours = [list(map(len, each["groups"])) for each in self._layout["optimizers"]]
        if not self.differences and sizes == ours:
            return self._layout
        return {
            "optimizers": [{"kind": "", "groups": []} for _ in local],
            "dense": {},
            "tables": {},
        }

    def _check_none_has_moved(self, saved_state: dict[str, Any]) -> None:
        """Such a weight would seem to be new, and start untrained."""
        now, then = (_by_key(each) for each in (self._layout, self._saved_layout))
        local = (then.keys() - now.keys()) & set(self._job.names().values())
        if moved := local | (now.keys() & saved_state.keys()):
            raise ValueError(
                f"{min(moved)!r} has moved to or from the servers, so nothing was restored; "
                "restore with the earlier `include`, and then distribute a copy from to_torch()"
            )

    def _follow_prefix(self) -> None:
        """A weight keeps its rows when its table gets another name."""
        earlier = _by_key(self._saved_layout)
        for key, name in _by_key(self._layout).items():
            old = earlier.get(key, name)
            if name not in self._saved and old not in self._layout["tables"]:
                self._saved[name] = self._saved.pop(old)
                self.differences.append(f"table {name!r} had the name {old!r}")

    def _fit_tables(self) -> None:
        parts = self._job.parts
        for name in sorted(self._saved.keys() - {each.name for each in parts}):
            self.differences.append(f"the model has no table {name!r}")
        for part in parts:
            name, binding, saved = part.name, part.binding, self._saved.get(part.name)
            members = self._layout["dense"].get(name, {})
            is_same = list(members.items()) == list(
                self._saved_layout["dense"].get(name, {}).items()
            )
            if (
                self._keeps_imports
                and binding.is_imported
                and saved is not None
                and not saved.clock
            ):
                continue  # A launch that never trained has saved rows that came before the import.
            if isinstance(part, ServerParameters) and not is_same:
                self._rearrange(part, members)
            elif saved is None:
                self.differences.append(f"table {name!r} is new")
            elif (saved.settings.dim, saved.settings.shape) != (
                binding.settings.dim,
                binding.settings.shape,
            ):
                self.differences.append(
                    f"table {name!r} has dim {binding.settings.dim}, not {saved.settings.dim}"
                )
            else:
                self.tables[name], then = as_saved(binding, saved), saved.settings
                wanted = binding.wanted_of(then)
                rows, saved_rows = (
                    each["tables"].get(own, {}).get("rows")
                    for each, own in ((self._layout, name), (self._saved_layout, saved.name))
                )
                if rows and saved_rows and rows != saved_rows:
                    self.differences.append(f"table {name!r} has {rows:,} rows, not {saved_rows:,}")
                if self.is_from_0_2_0:
                    then = replace(
                        then, optimizer=_as_now_matched(then.optimizer, wanted.optimizer)
                    )
                self.differences += [
                    f"table {name!r} has {each}" for each in wanted.differences(then)
                ]

    def _rearrange(self, part: ServerParameters, members: dict[str, int]) -> None:
        """Each member keeps its saved values and slots, whichever array had them."""
        self.differences.append(f"{part.name!r} holds other parameters")
        places = {}
        for name, earlier in self._saved_layout["dense"].items():
            start = 0
            for member, size in earlier.items():
                places[member], start = (self._saved[name], start), start + size
        saved = {key.replace(COMPILED, ""): value for key, value in self._model.items()}
        values = [saved.get(name, own) for name, own in zip(members, part.parameters, strict=True)]
        pieces, start = [], 0
        for member, size in members.items():
            if member in places and member in saved:
                pieces.append((*places[member], start, size))
            start += size
        self.tables[part.name] = rearranged(part.binding, flattened(values).numpy(), pieces)

    def _fit_optimizers(self) -> list[dict[str, Any]]:
        saved_local = [each for state in self._states for each in state["dense"]]
        groups, states = [], {}
        for state, layout in zip(saved_local, self._saved_layout["optimizers"], strict=True):
            for group, names in zip(state["param_groups"], layout["groups"], strict=False):
                groups.append((layout["kind"], names, group))
                for place, name in zip(group["params"], names, strict=True):
                    states[layout["kind"], name] = state["state"].get(place)
        is_same = self._layout["optimizers"] == self._saved_layout["optimizers"]
        if not is_same:
            self.differences.append(_other_optimizers(self._layout, self._saved_layout))
        resized = set(self._job.names().values()) - {
            key.replace(COMPILED, "") for key in self._model
        }
        layouts, in_order, fitted = iter(self._layout["optimizers"]), iter(groups), []
        for member in self._job.members:
            local = [each.state_dict() for each in member.local]
            for state, layout in zip(local, layouts, strict=False):
                kind = layout["kind"]
                for group, names in zip(state["param_groups"], layout["groups"], strict=True):
                    shared = (g for g in groups if g[0] == kind and set(g[1]) & set(names))
                    found = next(in_order if is_same else shared, None)
                    earlier = found[2] if found else {}
                    group.update(
                        {k: v for k, v in earlier.items() if k not in ("params", "param_names")}
                    )
                    for place, name in zip(group["params"], names, strict=True):
                        if name not in resized and (kind, name) in states:
                            state["state"][place] = states[kind, name]
                state["state"] = {place: own for place, own in state["state"].items() if own}
            fitted.append({"dense": local, **self._fit_groups(member.own)})
        return fitted

    def _fit_groups(self, own: Any) -> dict[str, Any]:
        """A table takes its saved rate if its optimizer is of the same class."""
        if own is None:
            return {}
        saved = {name: each for state in self._states for name, each in state["tables"].items()}
        tables = {}
        for name, group in own._groups.of_table.items():
            earlier: dict[str, Any] = {}
            if name in self.tables and (old := self._saved.get(name)) and old.name in saved:
                rules = old.settings.optimizer, self.tables[name].table.settings.optimizer
                earlier = saved[old.name]["group"] if len(set(map(type, rules))) == 1 else {}
            now = {key: group[key] for key in group if key not in ("params", "param_names")}
            kept = {k: v for k, v in earlier.items() if k not in (*FIXED, "param_names", "table")}
            tables[name] = {"group": now | kept}
        wrappers = {k: v for state in self._states for k, v in state.get("wrappers", {}).items()}
        known = {name for each in self._job.members if each.own for name in each.own.params}
        for name in sorted(wrappers.keys() - known):
            self.differences.append(f"the optimizer has no wrapper with {name!r}")
        return {
            "tables": tables,
            "wrappers": {k: v for k, v in wrappers.items() if k in own.params},
        }


def _by_key(layout: dict[str, Any]) -> dict[str, str]:
    """The tables' names, by those of their weights in a plain model's state."""
    return {each["key"]: name for name, each in layout["tables"].items()}


def _shape(value: Any) -> tuple[int, ...] | None:
    is_known = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return tuple(value.shape) if is_known else None


def _as_now_matched(saved: Any, wanted: Any) -> Any:
    """0.2.0 gave Adam the eps of SparseAdam, and TorchRec's tables not that of FBGEMM."""
    if isinstance(saved, sw.Adam) and isinstance(wanted, sw.Adam):
        return replace(saved, late_eps=wanted.late_eps)
    is_default = getattr(saved, "eps", None) == 1e-10 and getattr(wanted, "eps", None) == 1e-8
    return replace(saved, eps=1e-8) if is_default else saved


def _other_optimizers(ours: dict[str, Any], saved: dict[str, Any]) -> str:
    def trained(layout: dict[str, Any]) -> set[tuple[str, str]]:
        return {
            (n, each["kind"]) for each in layout["optimizers"] for g in each["groups"] for n in g
        }

    if new := trained(ours) - trained(saved):
        name, kind = min(new)
        return f"the checkpoint has no state of {kind} for {name!r}"
    return "the dense optimizers have other groups"
