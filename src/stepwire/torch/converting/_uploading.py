"""Rank 0 gives new tables their rows, and the other ranks wait for that."""

import time
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

import stepwire as sw
from stepwire.torch.modules._gradient import on_host
from stepwire.torch.training._seats import PATIENCE_SECONDS

_UPLOAD_FLOATS = 1 << 22  # A weight goes in pieces, so that one on a GPU is never copied whole.
_UPLOAD_POLL_SECONDS = 0.05


def take_empty_steps(client: sw.Client, steps: dict[sw.Table, int]) -> None:
    """Brings each table up to its steps before it has rows, which the steps would age."""
    wanted = {table: count for table, count in steps.items() if count and not len(table)}
    if not wanted:
        return
    with client.session(list(wanted)) as session:
        while session.step < max(wanted.values()):
            due = [table for table, count in wanted.items() if session.step < count]
            session.submit({table.name: ([], np.empty((0, table.dim))) for table in due})


def _pieces(table: sw.Table, weight: Tensor) -> Iterator[slice]:
    at_once = max(1, _UPLOAD_FLOATS // table.dim)
    return (slice(at, min(at + at_once, len(weight))) for at in range(0, len(weight), at_once))


def upload(
    table: sw.Table, weight: Tensor, slots: Sequence[Tensor] = (), first_step: int = 0
) -> None:
    """Assigns only the rows that the table lacks, and none once it is past `first_step`."""
    if weight.is_meta or table.step > first_step:
        return
    rows_before, differs = len(table), False
    for piece in _pieces(table, weight):
        keys, rows = np.arange(piece.start, piece.stop), on_host(weight.detach()[piece]).numpy()
        if rows_before < len(weight):
            state = torch.cat([on_host(each[piece]) for each in slots], 1) if slots else None
            table.assign(keys, rows, replace=False, slots=state)
        differs = differs or (rows_before > 0 and not np.array_equal(table.pull(keys), rows))
    if differs:
        warnings.warn(
            f"table {table.name!r} has not been trained, but keeps the rows that it had, which "
            f"differ from the model's. That is right if you have imported them; to start from "
            f"the model's, client.drop({table.name!r}) first",
            stacklevel=3,
        )


def await_upload(
    table: sw.Table, weight: Tensor, timeout: float | None, first_step: int = 0
) -> None:
    """Ranks start from different random weights, so only rank 0 uploads."""
    patience = PATIENCE_SECONDS if timeout is None else timeout
    seen, deadline = -1, 0.0
    while (
        not weight.is_meta
        and (step := table.step) <= first_step
        and (rows := len(table)) < len(weight)
    ):
        if rows + step > seen:
            seen, deadline = rows + step, time.monotonic() + patience
        elif time.monotonic() > deadline:
            failure = sw.StepTimeout(
                "timeout",
                f"table {table.name!r} has had {rows:,} of its {len(weight):,} rows for "
                f"{patience:g} s; rank 0 uploads them, so check that it calls distribute() too",
            )
            failure.missing = [0]
            raise failure
        time.sleep(_UPLOAD_POLL_SECONDS)
