"""Ordinary parameters that the servers train. The model keeps copies, for its forward."""

import warnings
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire.torch.modules._gradient import on_host
from stepwire.torch.modules._tracing import check_not_traced, uncompiled
from stepwire.torch.modules._weight import Trainer, cannot_pickle, sharing_deepcopy

_ATTRIBUTE = "_stepwire_parameters"


def flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([on_host(each.detach()).flatten() for each in tensors])


class ServerParameters:
    """One group's parameters, end to end in one dense array, so that a step sends them at once."""

    def __init__(self, model: nn.Module, table: sw.Dense, parameters: list[Tensor]) -> None:
        self.table, self.parameters = table, parameters
        self.trainer: Trainer | None = None
        self.left_local: list[Tensor] = []  # The group's parameters that were frozen at the start.
        self._last_read: sw.Dense | sw.ModelSession | None = None
        self._values_read = torch.empty(0)
        self._versions_read: list[int] | None = None  # Edits are allowed while there are none.
        vars(model).setdefault(_ATTRIBUTE, []).append(self)
        model.register_forward_pre_hook(self._before_forward)
        self.read(table)

    @classmethod
    def of(cls, model: nn.Module) -> list[Self]:
        return [each for module in model.modules() for each in vars(module).get(_ATTRIBUTE, ())]

    @property
    def has_gradient(self) -> bool:
        return any(each.grad is not None for each in self.parameters)

    def gradient(self) -> Tensor:
        return flattened(
            [torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters]
        )

    def check_gradients(self, world: int) -> None:
        """The servers step the whole array, with zeros for a parameter that has no gradient."""
        name, rule = self.table.name, self.table.optimizer
        if world > 1 and any(each.grad is not None for each in self.left_local):
            raise RuntimeError(
                f"a parameter that was frozen when distribute() made {name!r} has been thawed, and "
                "each rank would train its own copy; freeze it after distribute() instead"
            )
        idle = [each for each in self.parameters if each.grad is None]
        moves_by_itself = isinstance(rule, sw.Adam | sw.AdamW) or getattr(
            rule, "weight_decay", False
        )
        if not moves_by_itself or len(idle) in (0, len(self.parameters)):
            return
        message = (
            f"some parameters of {name!r} have no gradient, and {type(rule).__name__} would move "
            "them with the rest; give them a parameter group of their own before distribute()"
        )
        if not all(each.requires_grad for each in idle):
            raise RuntimeError(message)
        if world == 1:  # Otherwise another rank may have one.
            warnings.warn(message, stacklevel=2)

    def read(self, source: sw.Dense | sw.ModelSession) -> None:
        sizes = [each.numel() for each in self.parameters]
        values, self._versions_read = self._pulled(source), None
        pieces = values.split(sizes)  # type: ignore[no-untyped-call]
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            parameter.data.copy_(piece.view(parameter.shape))
        self._values_read, self._last_read = values, source
        self._versions_read = self._versions()

    def _pulled(self, source: sw.Dense | sw.ModelSession) -> Tensor:
        name = self.table.name
        whole = source.pull() if isinstance(source, sw.Dense) else source.pull({name: None})[name]
        return torch.from_numpy(whole)

    def _versions(self) -> list[int]:
        return [each._version for each in self.parameters]

    def allow_edits(self) -> None:
        """Lets the parameters be edited until the next read."""
        self._versions_read = None

    def check_unedited(self, thorough: bool = False) -> None:
        """Only a thorough check sees an edit through `.data`, which leaves the version alone."""
        if self._versions_read is None or (
            self._versions_read == self._versions() and not thorough
        ):
            return
        held = flattened(self.parameters)
        if not (_close(held, self._values_read) or _close(held, self._pulled(self.table))):
            raise RuntimeError(
                f"the parameters of {self.table.name!r} have been changed here, but the servers "
                "hold them and would undo that; initialise or load them before distribute(), or "
                "do without dense_on_server"
            )

    @uncompiled
    def _before_forward(self, *_: object) -> None:
        """Within a session each step renews the copies. Outside one, anybody may have trained."""
        if self.trainer is None:  # A copy of the model alone, such as an average, keeps its own.
            return
        check_not_traced(self.table)
        if torch.is_grad_enabled():
            if (session := self.trainer.session(self.table)) is not self._last_read:
                self.check_unedited(thorough=True)
                self.read(session)
        elif not isinstance(self._last_read, sw.ModelSession):
            self.check_unedited(thorough=True)
            self.read(self.table)

    def leave_session(self) -> None:
        self._last_read = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin: Self = sharing_deepcopy(self, memo, _last_read=None, _versions_read=None)
        return twin

    def __reduce__(self) -> NoReturn:
        raise cannot_pickle(self.table)


def _close(held: Tensor, values: Tensor) -> bool:
    """A cast to bfloat16 or float16 is no edit."""
    return torch.allclose(held, values, rtol=2.0**-7, atol=2.0**-24)
