"""What a job has outside its tables, and the files of a checkpoint that hold it."""

import io
import pickle
import random
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import stepwire as sw
from stepwire.checkpoint import _manifest
from stepwire.torch.modules._stand_ins import STEPPED
from stepwire.torch.modules._weight import Weight, weights_of
from stepwire.torch.modules._weight_user import RowlessState, WeightUser
from stepwire.torch.training._groups import State
from stepwire.torch.training._optimizer import Optimizer
from stepwire.torch.training._parameters import ServerParameters
from stepwire.torch.training._trainer import Trainer
from stepwire.torch.training._wrappers import COMPILED, listed, unwrapped

MODEL, TRAINING = "model.pt", "training.pt"


class Member(NamedTuple):
    """An optimizer of the job."""

    given: Any  # It may be a wrapper, which has to hear of a load.
    own: Optimizer | None
    local: list[torch.optim.Optimizer]

    @classmethod
    def of(cls, given: Any) -> "Member":
        inner = given
        while not isinstance(inner, Optimizer) and hasattr(inner, "_optimizer"):
            inner = inner._optimizer
        if isinstance(inner, Optimizer):
            return cls(given, inner, inner._dense)
        if any(isinstance(each, Optimizer) for each in listed(given)):
            raise TypeError(f"give the optimizers inside the {type(given).__name__}, as a list")
        return cls(given, None, listed(given))

    def state(self) -> dict[str, Any]:
        if self.own is None:
            return {"dense": [each.state_dict() for each in self.local], "tables": {}}
        return dict(self.given.state_dict())

    def load(self, state: dict[str, Any]) -> None:
        if self.own is None:
            for optimizer, own in zip(self.local, state["dense"], strict=True):
                optimizer.load_state_dict(own)
        else:
            self.given.load_state_dict(state)
        self.given.zero_grad(set_to_none=True)


class Job:
    """A model, with the optimizers that were given and any other that trains one of its tables."""

    def __init__(self, model: nn.Module, optimizers: Any) -> None:
        self.model = unwrapped(model)
        given = optimizers if isinstance(optimizers, Sequence) else [optimizers]
        self._given = sorted(map(Member.of, given), key=lambda each: each.own is None)
        if not self._given or (first := self._given[0].own) is None:
            raise TypeError("give the optimizer that distribute() returned, or a wrapper of it")
        self.rank, self.world = first._seats.rank, first._seats.world

    @property
    def members(self) -> list[Member]:
        covered = {b.name for each in self._given if each.own for b in each.own._seats.bindings}
        trainers = (p.trainer for p in self._model_parts() if p.name not in covered)
        others = dict.fromkeys(each.optimizer for each in trainers if isinstance(each, Trainer))
        return [*self._given, *map(Member.of, others)]

    @property
    def trainers(self) -> list[Trainer]:
        return [each.own._trainer for each in self.members if each.own]

    def _model_parts(self) -> list[Weight | ServerParameters]:
        return [*weights_of(self.model), *ServerParameters.of(self.model)]

    @property
    def parts(self) -> list[Weight | ServerParameters]:
        """Each table and dense parameter on the servers, once."""
        parts: list[Weight | ServerParameters] = []
        for trainer in self.trainers:
            parts += [*trainer.weights, *trainer.on_server]
        return list({each.name: each for each in parts + self._model_parts()}.values())

    def names(self) -> dict[Tensor, str]:
        return {each: name.replace(COMPILED, "") for name, each in self.model.named_parameters()}

    def layout(self) -> dict[str, Any]:
        """Which parameter each table is for, and each place in the optimizers and dense arrays."""
        names = self.names()

        def named(parameters: list[Tensor], where: str) -> list[str]:
            return [names.get(each, f"{where}[{at}]") for at, each in enumerate(parameters)]

        local, tables = [each for member in self.members for each in member.local], dict[str, Any]()
        for path, module in self.model.named_modules():
            if isinstance(module, WeightUser):
                key = f"{path}.weight".replace(COMPILED, "").lstrip(".")
                tables.setdefault(module._remote.name, {"key": key, "rows": module._remote.size})
        return {
            "optimizers": [
                {
                    "kind": type(each).__name__,
                    "groups": [
                        named(g["params"], f"{n}.{m}") for m, g in enumerate(each.param_groups)
                    ],
                }
                for n, each in enumerate(local)
            ],
            "tables": tables,
            "dense": {
                part.name: dict(
                    zip(
                        named(part.parameters, part.name),
                        map(torch.numel, part.parameters),
                        strict=True,
                    )
                )
                for part in self.parts
                if isinstance(part, ServerParameters)
            },
        }

    def files(self, extra: Any, random_states: list[Any]) -> dict[str, bytes]:
        """Refuses whatever a restore could not read."""
        self._check_covers_all(extra)
        (state := RowlessState())._metadata = OrderedDict()  # type: ignore[attr-defined]
        self.model.state_dict(destination=state)
        first, *others = (each.state() for each in self.members)
        training = {"optimizer": first, "others": others, "layout": self.layout()}
        _saved("extra", extra := _with_plain_numbers(extra))
        training = _with_plain_numbers(training) | {"extra": extra, "random": random_states}
        return {
            MODEL: _saved("the model's state", without_wrappers(state)),
            TRAINING: _saved("the optimizer's state", training),
        }

    def _check_covers_all(self, extra: Any) -> None:
        covered, names = [each for member in self.members for each in member.local], self.names()
        in_extra = _places(tree_leaves(extra))
        for optimizer in set(STEPPED).difference(covered):
            for parameter, state in (
                () if isinstance(optimizer.state, State) else optimizer.state.items()
            ):
                held = _places(state.values())
                is_in_backward = hasattr(parameter, "_in_backward_optimizers")
                if parameter in names and held - in_extra and not is_in_backward:
                    raise ValueError(
                        f"a {type(optimizer).__name__} also trains {names[parameter]!r}, and its "
                        "state would be lost; give Checkpoints a list of all the optimizers"
                    )


def _places(values: Iterable[Any]) -> set[int]:
    """Where the tensors among the values lie. A sparse one has no address."""
    tensors = (each for each in values if type(each) is Tensor)
    return {each.data_ptr() if each.layout == torch.strided else id(each) for each in tensors}


def without_wrappers(state: Any) -> OrderedDict[str, Any]:
    plain = OrderedDict((key.replace(COMPILED, ""), value) for key, value in state.items())
    metadata = getattr(state, "_metadata", {})
    plain._metadata = OrderedDict(  # type: ignore[attr-defined]
        (f"{key}.".replace(COMPILED, "")[:-1], value) for key, value in metadata.items()
    )
    return plain


def _with_plain_numbers(state: Any) -> Any:
    """A schedule that is written with numpy leaves its numbers in the optimizer's groups."""
    return tree_map_only(np.generic, lambda number: number.item(), state)


def _saved(what: str, state: Any) -> bytes:
    try:
        torch.save(state, file := io.BytesIO())
        loaded(file.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as cause:
        raise TypeError(
            f"{what} can have tensors, numbers, strings, and lists and dicts of them, so nothing "
            "was saved; turn the rest into those, as with tolist() or state_dict()"
        ) from cause
    return file.getvalue()


def loaded(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


def read_files(folder: Path) -> list[Any]:
    """Returns the model's state, and the rest."""
    try:
        files = [(folder / each).read_bytes() for each in (MODEL, TRAINING)]
        (folder / _manifest.FILE_NAME).stat()  # `no_checkpoint` would suggest a fresh start.
        # torch.load does not look at the checksums that torch.save writes.
        if broken := next(
            filter(None, (zipfile.ZipFile(io.BytesIO(f)).testzip() for f in files)), None
        ):
            raise ValueError(f"{broken} does not match its checksum")
        return list(map(loaded, files))
    except PermissionError:
        raise
    except Exception as cause:
        message = f"{str(folder)!r} is damaged ({cause}); restore an earlier one by its name"
        raise sw.StepwireError("bad_checkpoint", message) from cause


def random_state(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *rest),  # type: ignore[attr-defined]
        "cpu": torch.get_rng_state(),
    }
    if hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
        state[device.type] = module.get_rng_state(device)  # type: ignore[union-attr]
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)
