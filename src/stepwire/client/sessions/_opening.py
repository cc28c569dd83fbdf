"""Checks the arguments of `session()`, and opens the kind of session that its mode asks for."""

import math
import os
from typing import Literal

from msgspec import UNSET

from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.client.sessions._async import AsyncSession
from stepwire.client.sessions._geo import GeoSession
from stepwire.client.sessions._half_async import HalfAsyncSession
from stepwire.client.sessions._membership import Joining
from stepwire.client.sessions._modes import Async, Geo, HalfAsync, Mode, Sync
from stepwire.client.sessions._session import Session
from stepwire.client.sessions._sync import SyncSession
from stepwire.wire import _checks
from stepwire.wire._codec import WORLD_MAX
from stepwire.wire._messages import Terms

_MODE_NAMES = {Sync: "sync", Async: "async", HalfAsync: "half_async", Geo: "geo"}


def open_session(
    tables: RemoteTable | list[RemoteTable],
    rank: int,
    world: int,
    reduce: Literal["mean", "sum"],
    *,
    mode: Mode | None,
    job: str | None,
    step: int | None,
    timeout: float | None,
    rank_timeout: float | None,
    wire: Literal["float32", "bfloat16"],
) -> Session:
    """A session on a list of tables takes and gives mappings by name, in place of arrays."""
    by_name = isinstance(tables, list)
    listed = sorted(tables, key=lambda each: each.name) if isinstance(tables, list) else [tables]
    world = _checks.integer("world", world, 1, WORLD_MAX)
    if reduce not in ("mean", "sum"):
        raise ValueError(f"reduce must be 'mean' or 'sum', not {reduce!r}")
    if wire not in ("float32", "bfloat16"):
        raise ValueError(f"wire must be 'float32' or 'bfloat16', not {wire!r}")
    mode = Sync() if mode is None else mode
    if type(mode) not in _MODE_NAMES:
        raise TypeError(
            "mode must be one of stepwire's Sync(), Async(...), HalfAsync(...) and Geo(...), "
            f"not {mode!r}"
        )
    if job is not None:
        job = _checks.label("job", job)
    elif inherited := os.environ.get("STEPWIRE_JOB"):
        job = _checks.label("STEPWIRE_JOB", inherited)
    staleness = mode.staleness if isinstance(mode, Async) else None
    joining = Joining(
        listed,
        by_name,
        Terms(
            world,
            reduce,
            _MODE_NAMES[type(mode)],
            job,
            staleness,
            _absence(rank_timeout),
            UNSET if wire == "float32" else wire,
        ),
        _checks.integer("rank", rank, 0, world - 1),
        None if step is None else _checks.integer("step", step, 0),
        listed[0].cluster.timeout if timeout is None else _checks.seconds(timeout),
    )
    match mode:
        case Sync():
            return SyncSession(joining)
        case Async():
            return AsyncSession(joining, mode)
        case HalfAsync():
            return HalfAsyncSession(joining, mode)
        case Geo():
            return GeoSession(joining, mode)


def _absence(rank_timeout: float | None) -> float | None:
    if rank_timeout is None:
        return None
    if not (seconds := _checks.number("rank_timeout", rank_timeout, 0, math.inf)):
        raise ValueError("rank_timeout must be above 0, so that a rank has time to reconnect")
    return None if seconds == math.inf else seconds
