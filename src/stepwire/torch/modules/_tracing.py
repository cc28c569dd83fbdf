"""Keeps what talks to the servers out of the graphs that PyTorch captures."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

import stepwire as sw

_Function = TypeVar("_Function", bound=Callable[..., Any])
# In torch 2.6, is_compiling is what tells of an export.
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


def uncompiled(function: _Function) -> _Function:
    """Has `torch.compile` run the function as it is, between its graphs."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def cannot_trace(table: sw.Table | sw.Dense) -> RuntimeError:
    return RuntimeError(
        f"the model cannot be traced, scripted or exported, because {table.name!r} is on the "
        "servers; build a plain one, from its state_dict() and its embeddings' to_torch()"
    )


def check_not_traced(table: sw.Table | sw.Dense) -> None:
    """A trace would keep this batch's rows for every other."""
    if torch.jit.is_tracing() or _is_exporting():  # type: ignore[attr-defined, no-untyped-call]
        raise cannot_trace(table)
