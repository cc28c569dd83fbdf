"""The parameters through which PyTorch's own tools reach a table, and what they refuse.

A table's *slot* has no rows, and its `grad` is the table's gradient. A module's *switch* is what
autograd and DDP take for the weight.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from stepwire.torch.modules._backward import backward_into, no_autograd_grad, reaches_a_table
from stepwire.torch.modules._gradient import Gradient, name_of, tensors_in
from stepwire.torch.modules._tracing import stop_capture

_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")
_NO_EDITS = ("requires_grad_", "share_memory_", "detach_", "_apply_")
STEPPED = weakref.WeakSet[torch.optim.Optimizer]()  # Checkpoints look here for any that they lack.


def _refuse_loss(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "the loss uses model.parameters(), which has only stand-ins for a table's rows; penalise "
        "module.weight or the batch's rows instead, and leave out the parameters with "
        "'_remote.' in their names"
    )


class _Guarded(Tensor):
    """A slot, or another name for one, which refuses an edit that is meant for the rows."""

    slot: "Slot"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if func is torch.autograd.grad and reaches_a_table(*args):
            raise no_autograd_grad()
        if func is torch.autograd.backward and kwargs["inputs"]:
            return backward_into(*args, **kwargs)
        is_method = name.endswith("_") and not name.endswith("__") and name not in _NO_EDITS
        sets_data = name == "__set__" and func.__self__.__name__ == "data"
        if is_method or sets_data or name in _IN_PLACE_OPERATORS:
            for target in tensors_in(args[:1] or [kwargs.get("tensor")]):
                if isinstance(target, _Guarded):
                    target.slot.refuse_edit()
        with torch._C.DisableTorchFunctionSubclass():
            try:
                result = func(*args, **kwargs)
            except RuntimeError:  # A slot has no rows, so it fits no real weight.
                for source in tensors_in(args[1:] if is_method else ()):
                    if isinstance(source, _Guarded):
                        source.slot.refuse_edit()
                raise
            if name in ("data", "detach"):
                result = result.as_subclass(_Guarded)
                result.slot = args[0].slot
        return result


class Slot(_Guarded, nn.Parameter):
    gradient: Gradient
    is_converted = False  # The program was written for a plain weight.

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Self:
        slot: Self = Tensor._make_subclass(cls, data, True)
        Tensor.register_hook(slot, _refuse_loss)  # type: ignore[no-untyped-call]
        slot.requires_grad = requires_grad
        return slot

    @property
    def slot(self) -> "Slot":  # type: ignore[override]
        return self

    def _get_grad(self) -> Tensor | None:
        stop_capture(self.gradient.table)
        return self.gradient.as_tensor(self)

    grad = property(
        _get_grad,
        lambda self, rows: self.gradient.set_tensor(rows),
        lambda self: self.gradient.set_tensor(None),
    )

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        handle = RemovableHandle(self.gradient.hooks)
        self.gradient.hooks[handle.id] = hook
        return handle

    def register_post_accumulate_grad_hook(self, hook: Any) -> NoReturn:
        raise RuntimeError(
            f"table {self.gradient.table!r} cannot run a hook after its gradient has been added "
            "up; use register_hook(), or apply_optimizer_in_backward() before distribute()"
        )

    def refuse_edit(self) -> NoReturn:
        raise RuntimeError(
            f"an edit, copy or average of the model's parameters cannot reach table "
            f"{self.gradient.table!r}, which is on the servers; use module.weight, state_dict() or "
            "to_torch(), or leave out the parameters with '_remote.' in their names"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Slot":
        with torch._C.DisableTorchFunctionSubclass():
            memo[id(self)] = twin = Slot(self.data.clone(), self.requires_grad)
        twin.gradient = Gradient(self.gradient.table, self.gradient.dim)
        twin.is_converted = self.is_converted
        return twin


class StandIn(nn.Module):
    """A stand-in is no part of a model's state."""

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass


class Switch(StandIn):
    """A switch's dtype and device are those of its module's output."""

    def __init__(self) -> None:
        super().__init__()
        self.switch = nn.Parameter(torch.zeros(1))

    @property
    def tensor(self) -> Tensor:
        """The switch, without the slow search that a module's attribute takes."""
        return self._parameters["switch"]  # type: ignore[return-value]


class SlotHolder(StandIn):
    def __init__(self, table: str, dim: int) -> None:
        super().__init__()
        _watch_optimizers()
        self.weight = Slot(torch.empty(0, dim))  # Code that picks by this name must not miss it.
        self.weight.gradient = Gradient(table, dim)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """DDP asks each module, and must not average the slot. A parent lists it all the same."""
        return iter(())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move or a cast, after which the slot is the same object, as optimizers expect."""
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            slot, moved = self.weight, fn(self.weight.data)
            if moved.dtype != slot.dtype or moved.device != slot.device:
                slot.gradient.detach()
                state, twin = copy.copy(vars(slot)), Slot(moved, slot.requires_grad)
                torch.utils.swap_tensors(slot, twin)  # type: ignore[no-untyped-call]
                vars(slot).update(state)
        return self


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_slots)


def _refuse_slots(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Other optimizers may be wrappers of ours, and otherwise fail as they edit the slot."""
    STEPPED.add(optimizer)
    if not type(optimizer).__module__.startswith("torch.optim"):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            slot = getattr(parameter, "slot", None) if type(parameter) is not nn.Parameter else None
            if isinstance(slot, Slot) and slot.gradient.get() is not None:
                raise cannot_train(optimizer, slot)


def cannot_train(optimizer: torch.optim.Optimizer, slot: Slot) -> RuntimeError:
    advice = "step stepwire.torch.Optimizer(model, optimizer) in its place"
    if slot.is_converted:
        advice = "give it to distribute() too, and step the optimizer that comes back"
    kind = type(optimizer).__name__
    return RuntimeError(f"{kind} cannot train table {slot.gradient.table!r}; {advice}")
