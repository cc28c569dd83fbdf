"""How autograd hands a table its gradient."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from stepwire.torch.modules._gradient import Arrays
from stepwire.torch.modules._tracing import uncompiled

_TELLS_INPUTS = torch.__version__ >= "2.11"  # Earlier releases never lead to backward_into().
# No caller can name this leaf, so only a backward that has no `inputs` reaches it.
with torch.inference_mode(False):
    _UNNAMED = torch.empty(0, device="cpu", requires_grad=True)


class HasSlot(Protocol):
    slot: Any


def no_autograd_grad() -> RuntimeError:
    return RuntimeError(
        "torch.autograd.grad cannot return a table's gradient; call backward(), or ask for that of "
        "the module's output, or of the other parameters"
    )


class _Recorded(torch.autograd.Function):
    """Makes results part of the graph, and gives their gradients to the weights that train."""

    @staticmethod
    def forward(
        context: Any, switch: Tensor, _: Tensor, results: list[Tensor], to: Any
    ) -> tuple[Tensor, ...]:
        context.switch, context.named = switch, ()
        context.weights, context.trained, context.by_table = to
        return tuple(results)

    @staticmethod
    @uncompiled
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (to_switch, _), (to_unnamed, _) = context.next_functions
        try:
            takes_all = torch._C._will_engine_execute_node(to_switch)
        except RuntimeError:  # The engine is about to return the switch's gradient, not keep it.
            raise no_autograd_grad() from None
        if _TELLS_INPUTS:  # A filter of parameters that leaves out the table may keep its switch.
            takes_all = torch._C._will_engine_execute_node(to_unnamed)
        found = context.by_table(*gradients)
        for weight, is_trained, arrays in zip(context.weights, context.trained, found, strict=True):
            if is_trained and (takes_all or id(weight.slot) in context.named):
                weight.slot.gradient.record(arrays, weight.slot)
        return torch.zeros_like(context.switch), None, None, None


def recorded(
    weights: Sequence[HasSlot],
    trained: list[bool],
    switch: Tensor,
    results: list[Tensor],
    by_table: Callable[..., list[Arrays]],
) -> Sequence[Tensor]:
    """`by_table` turns the gradients of the results into those of the weights."""
    if True not in trained:
        return results
    # One table of a frozen collection can be thawed by itself.
    if not switch.requires_grad:
        switch = switch.detach().requires_grad_()
    to = weights, trained, by_table
    tracked: Sequence[Tensor] = _Recorded.apply(switch, _UNNAMED, results, to)  # type: ignore[no-untyped-call]
    return tracked


def backward_into(losses: Sequence[Any], inputs: Sequence[Any], **options: Any) -> None:
    """`backward(inputs=...)`, where the inputs may name tables, which the graph does not have."""
    named = _slots_in(inputs)
    reads = list(_reads_of(named, losses))
    # Of an excerpt of a weight, the graph has the tensor inside.
    inputs = [getattr(each, "viewed", each) for each in inputs] + [read.switch for read in reads]
    try:
        for read in reads:
            read.named = named
        with torch._C.DisableTorchFunctionSubclass():
            torch.autograd.backward(losses, inputs=inputs, **options)
    finally:
        for read in reads:  # The graph may be kept for another backward.
            read.named = ()


def reaches_a_table(outputs: Sequence[Any], inputs: Sequence[Any]) -> bool:
    return any(_reads_of(_slots_in(inputs), outputs))


def _slots_in(inputs: Sequence[Any]) -> set[int]:
    return {id(each.slot) for each in inputs if hasattr(each, "slot") and each.requires_grad}


def _reads_of(slots: set[int], losses: Sequence[Any]) -> Iterator[Any]:
    """The nodes behind the losses that have read one of these tables."""
    waiting: list[Any] = [
        each.grad_fn if isinstance(each, Tensor) else each.node for each in losses
    ]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            if hasattr(node, "by_table") and any(id(w.slot) in slots for w in node.weights):
                yield node
