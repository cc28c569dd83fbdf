"""Keeps what talks to the servers out of the graphs that PyTorch captures."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch.fx import _symbolic_trace

_Function = TypeVar("_Function", bound=Callable[..., Any])
# In torch 2.6, is_compiling is what tells of an export.
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


def uncompiled(function: _Function) -> _Function:
    """Has `torch.compile` run the function as it is, between its graphs."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def cannot_trace(table: str) -> RuntimeError:
    return RuntimeError(
        f"the model cannot be traced, scripted, exported or given to torch.func, because {table!r} "
        "is on the servers; use the plain copy that stepwire.torch.to_torch() gives, and "
        "TorchRec's TrainPipelineBase in place of a pipeline that traces"
    )


def check_not_traced(table: str) -> None:
    """A trace would keep this batch's rows for every other."""
    if (
        torch._C._is_tracing()
        or _symbolic_trace._is_fx_tracing_flag
        or torch._C._are_functorch_transforms_active()
        or _is_exporting()
    ):
        raise cannot_trace(table)


def stop_capture(table: str) -> None:
    """Dynamo and export copy a parameter with its gradient, and a slot's has another shape."""
    if torch._guards.TracingContext.try_get() is not None:
        check_not_traced(table)
        from torch._dynamo.exc import Unsupported

        raise Unsupported(f"the gradient of table {table!r} is read outside the graph")
    # An export does so before it sets any flag.
    if sys._getframe(2).f_globals.get("__name__") == "torch._subclasses.meta_utils":
        raise cannot_trace(table)


def refuse_quantizing(table: str) -> NoReturn:
    """A quantizer gives every module a `qconfig`, and passes over the classes that it lacks."""
    raise RuntimeError(
        f"the model cannot be quantized, because {table!r} is on the servers; quantize the plain "
        "copy that stepwire.torch.to_torch() gives"
    )
