"""Ordinary parameters that the servers train. The model keeps copies, for its forward."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire.torch._tracing import check_not_traced, uncompiled
from stepwire.torch._weight import cannot_pickle, on_host, sharing_deepcopy

_ATTRIBUTE = "_stepwire_parameters"


def flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([on_host(each.detach()).flatten() for each in tensors])


class ServerParameters:
    """One group's parameters, end to end in one dense array, so that a step sends them at once."""

    def __init__(self, model: nn.Module, table: sw.Dense, parameters: list[Tensor]) -> None:
        self.table, self.parameters = table, parameters
        self.session: Callable[[str], sw.DenseSession] | None = None  # Given by the optimizer.
        self._last_read: sw.Dense | sw.DenseSession | None = None
        self._values_read = torch.empty(0)
        self._versions_read: list[int] | None = None  # None while edits are allowed.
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
        values, self._versions_read = _pulled(source), None
        pieces = values.split(sizes)  # type: ignore[no-untyped-call]
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            parameter.data.copy_(piece.view(parameter.shape))
        self._values_read, self._last_read = values, source
        self._versions_read = self._versions()

    def _versions(self) -> list[int]:
        return [each._version for each in self.parameters]

    def allow_edits(self) -> None:
        """Until the next read."""
        self._versions_read = None

    def check_unedited(self, thorough: bool = False) -> None:
        """Only a thorough check sees an edit through `.data`, which leaves the version alone."""
        if self._versions_read is None or (
            self._versions_read == self._versions() and not thorough
        ):
            return
        held = flattened(self.parameters)
        if not (_close(held, self._values_read) or _close(held, _pulled(self.table))):
            raise RuntimeError(
                f"the parameters of {self.table.name!r} have been changed here, but the servers "
                "hold them and would undo that; initialise or load them before distribute(), or "
                "do without dense_on_server"
            )

    @uncompiled
    def _before_forward(self, *_: object) -> None:
        """Within a session each step renews the copies. Outside one, anybody may have trained."""
        if self.session is None:  # A copy of the model alone, such as an average, keeps its own.
            return
        check_not_traced(self.table)
        if torch.is_grad_enabled():
            if (session := self.session(self.table.name)) is not self._last_read:
                self.check_unedited(thorough=True)
                self.read(session)
        elif not isinstance(self._last_read, sw.DenseSession):
            self.check_unedited(thorough=True)
            self.read(self.table)

    def leave_session(self) -> None:
        self._last_read = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin: Self = sharing_deepcopy(self, memo, _last_read=None, _versions_read=None)
        return twin

    def __reduce__(self) -> NoReturn:
        raise cannot_pickle(self.table)


def _pulled(source: sw.Dense | sw.DenseSession) -> Tensor:
    return torch.from_numpy(source.pull())


def _close(held: Tensor, values: Tensor) -> bool:
    """A cast to bfloat16 or float16 is no edit."""
    return torch.allclose(held, values, rtol=2.0**-7, atol=2.0**-24)
