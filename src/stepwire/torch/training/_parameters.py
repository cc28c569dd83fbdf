"""Ordinary parameters that the servers train. The model keeps copies, for its forward."""

from typing import Any, Self

import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire._runs._binding import Binding
from stepwire.torch.modules._gradient import on_host
from stepwire.torch.modules._tracing import check_not_traced, uncompiled
from stepwire.torch.modules._weight import Trainer, sharing_deepcopy

_ATTRIBUTE = "_stepwire_parameters"


def flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([on_host(each.detach()).flatten() for each in tensors])


class ServerParameters:
    """One group's parameters, end to end in one dense array, so that a step sends them at once."""

    def __init__(
        self, model: nn.Module, binding: Binding[sw.Dense], parameters: list[Tensor]
    ) -> None:
        self.binding, self.name, self.parameters = binding, binding.name, parameters
        self.trainer: Trainer | None = None
        self.left_local: list[Tensor] = []  # The group's parameters that were frozen at the start.
        self._last_read: sw.Client | sw.ModelSession | None = None
        self._values_read = torch.empty(0)
        self.is_being_restored = False  # The servers may have no such array meanwhile.
        self._versions_read: list[int] | None = None  # Edits are allowed while there are none.
        vars(model).setdefault(_ATTRIBUTE, []).append(self)
        self._hooks = [
            model.register_forward_pre_hook(self._before_forward),
            model.register_state_dict_pre_hook(self.renew),  # type: ignore[no-untyped-call]
            model.register_load_state_dict_post_hook(self._after_load),  # type: ignore[no-untyped-call]
        ]
        if binding.is_open:
            self.read(binding.client)

    def detach_from(self, model: nn.Module) -> None:
        vars(model).pop(_ATTRIBUTE, None)
        for hook in self._hooks:
            hook.remove()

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
        name, rule = self.name, self.binding.settings.optimizer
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
        # With several ranks, another may have a gradient, as under DDP.
        if world == 1 or not all(each.requires_grad for each in idle):
            raise RuntimeError(
                f"some parameters of {name!r} have no gradient, and {type(rule).__name__} would "
                "move them with the rest; give them a parameter group of their own before "
                "distribute()"
            )

    def read(self, source: sw.Client | sw.ModelSession) -> None:
        sizes = [each.numel() for each in self.parameters]
        values, self._versions_read = self._pulled(source), None
        pieces = values.split(sizes)  # type: ignore[no-untyped-call]
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            parameter.data.copy_(piece.view(parameter.shape))
        self._values_read, self._last_read = values, source
        self._versions_read = self._versions()

    def _pulled(self, source: sw.Client | sw.ModelSession) -> Tensor:
        name = self.binding.table.name  # This raises if the servers have no such array.
        return torch.from_numpy(source.pull({name: None})[name])

    def _versions(self) -> list[int]:
        return [each._version for each in self.parameters]

    def check_unedited(self, thorough: bool = False) -> None:
        """Only a thorough check sees an edit through `.data`, which leaves the version alone."""
        if self._versions_read is None or (
            self._versions_read == self._versions() and not thorough
        ):
            return
        held = flattened(self.parameters)
        if not (_close(held, self._values_read) or _close(held, self._pulled(self.binding.client))):
            raise RuntimeError(
                f"the parameters of {self.name!r} have been changed here, but the servers "
                "hold them and would undo that; initialise them before distribute(), load the "
                "whole model's state, or do without dense_on_server"
            )

    @uncompiled
    def _before_forward(self, *_: object) -> None:
        """Within a session each step renews the copies. Outside one, anybody may have trained."""
        if self.trainer is None:  # A copy of the model alone, such as an average, keeps its own.
            return
        check_not_traced(self.name)
        is_in_session = isinstance(self._last_read, sw.ModelSession)
        if torch.is_grad_enabled() or not is_in_session:
            source = (
                self.trainer.source(self.binding)
                if torch.is_grad_enabled()
                else self.binding.client
            )
            if not (is_in_session and source is self._last_read):
                self.check_unedited(thorough=True)
                self.read(source)

    def renew(self, *_: object) -> None:
        """Brings the copies up to date for a reader other than a forward."""
        if self.trainer is not None and not self.is_being_restored:
            self.trainer.settle()
            if not isinstance(self._last_read, sw.ModelSession):
                self.check_unedited(thorough=True)
                self.read(self.binding.client)

    def _after_load(self, *_: object) -> None:
        """The servers take what a state has changed, and keep their slots."""
        if self.trainer is None:
            return
        held, stored = flattened(self.parameters), self._pulled(self.binding.client)
        pieces = stored.split([each.numel() for each in self.parameters])  # type: ignore[no-untyped-call]
        rounded = [new.to(each.dtype) for new, each in zip(pieces, self.parameters, strict=True)]
        before = self._values_read
        is_loaded = before.shape != held.shape or self._versions_read != self._versions()
        if is_loaded and not torch.equal(held, flattened(rounded)):
            self.trainer.settle()
            self.trainer.before_edit(self.binding)
            self.binding.write(None, held.numpy())
            self._values_read = held

    def leave_session(self) -> None:
        self._last_read = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin: Self = sharing_deepcopy(self, memo, _last_read=None, _versions_read=None)
        return twin


def _close(held: Tensor, values: Tensor) -> bool:
    """A cast to bfloat16 or float16 is no edit."""
    return torch.allclose(held, values, rtol=2.0**-7, atol=2.0**-24)
