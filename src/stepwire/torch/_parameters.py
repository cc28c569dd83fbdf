"""Ordinary parameters that the servers train. The model keeps copies, for its forward."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire.torch._weight import on_host, sharing_deepcopy

_ATTRIBUTE = "_stepwire_parameters"


def flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([on_host(each.detach()).flatten() for each in tensors])


class ServerParameters:
    """One group's parameters, end to end in one dense array, so that a step sends them at once."""

    def __init__(self, model: nn.Module, table: sw.Dense, parameters: list[Tensor]) -> None:
        self.table, self.parameters = table, parameters
        self.session: Callable[[str], sw.DenseSession] | None = None  # Given by the optimizer.
        self._last_read: sw.Dense | sw.DenseSession | None = None
        vars(model).setdefault(_ATTRIBUTE, []).append(self)
        model.register_forward_pre_hook(self._before_forward)
        self.read(table)

    @classmethod
    def of(cls, model: nn.Module) -> list[Self]:
        return [each for module in model.modules() for each in vars(module).get(_ATTRIBUTE, ())]

    def gradient(self) -> Tensor:
        return flattened(
            [torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters]
        )

    def read(self, source: sw.Dense | sw.DenseSession) -> None:
        sizes = [each.numel() for each in self.parameters]
        pieces = torch.from_numpy(source.pull()).split(sizes)  # type: ignore[no-untyped-call]
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            parameter.data.copy_(piece.view(parameter.shape))
        self._last_read = source

    def _before_forward(self, *_: object) -> None:
        """Within a session each step renews the copies. Outside one, anybody may have trained."""
        if self.session is not None and torch.is_grad_enabled():
            if (session := self.session(self.table.name)) is not self._last_read:
                self.read(session)
        elif not isinstance(self._last_read, sw.DenseSession):
            self.read(self.table)

    def leave_session(self) -> None:
        self._last_read = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self._last_read)] = self._last_read
        twin: Self = sharing_deepcopy(self, self.table, memo)
        twin.leave_session()
        return twin
