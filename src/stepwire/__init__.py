"""The transport and commit layer for parameter servers that train sparse embedding tables."""

from stepwire._connect import connect
from stepwire.client._client import Client
from stepwire.client._dense import Dense, DenseSession
from stepwire.client._modes import Async, Geo, HalfAsync, Sync
from stepwire.client._session import PendingPull, PendingStep, Session
from stepwire.client._table import Table
from stepwire.server._limits import Limits
from stepwire.server._server import Server
from stepwire.store._plugins import get_include
from stepwire.store._settings import (
    SGD,
    Adagrad,
    Adam,
    Constant,
    GroupAdagrad,
    GroupAdam,
    MinCount,
    Normal,
    Probability,
    RowwiseAdagrad,
    Uniform,
    Zeros,
)
from stepwire.wire._arrays import as_keys
from stepwire.wire._errors import SessionFailed, StepTimeout, StepwireError

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Async",
    "Client",
    "Constant",
    "Dense",
    "DenseSession",
    "Geo",
    "GroupAdagrad",
    "GroupAdam",
    "HalfAsync",
    "Limits",
    "MinCount",
    "Normal",
    "PendingPull",
    "PendingStep",
    "Probability",
    "RowwiseAdagrad",
    "Server",
    "Session",
    "SessionFailed",
    "StepTimeout",
    "StepwireError",
    "Sync",
    "Table",
    "Uniform",
    "Zeros",
    "as_keys",
    "connect",
    "get_include",
]
