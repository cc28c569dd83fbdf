"""The transport and commit layer for parameter servers that train sparse embedding tables."""

from stepwire._connect import connect
from stepwire.client._client import Client, Dense, Table
from stepwire.client._dense import DenseSession
from stepwire.client._model_session import ModelSession, PendingRows
from stepwire.client.checkpoints._pending import PendingSave
from stepwire.client.sessions._modes import Async, Geo, HalfAsync, Sync
from stepwire.client.sessions._session import PendingPull, PendingStep, Session
from stepwire.server._server import Server
from stepwire.server.net._limits import Limits
from stepwire.store._interface import Store
from stepwire.store._plugins import get_include
from stepwire.store._settings import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Constant,
    Ftrl,
    GroupAdagrad,
    GroupAdam,
    MinCount,
    Normal,
    Probability,
    RowwiseAdagrad,
    StoreOptimizer,
    Uniform,
    Zeros,
)
from stepwire.wire._arrays import as_keys
from stepwire.wire._errors import SessionFailed, StepTimeout, StepwireError

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Async",
    "Client",
    "Constant",
    "Dense",
    "DenseSession",
    "Ftrl",
    "Geo",
    "GroupAdagrad",
    "GroupAdam",
    "HalfAsync",
    "Limits",
    "MinCount",
    "ModelSession",
    "Normal",
    "PendingPull",
    "PendingRows",
    "PendingSave",
    "PendingStep",
    "Probability",
    "RowwiseAdagrad",
    "Server",
    "Session",
    "SessionFailed",
    "StepTimeout",
    "StepwireError",
    "Store",
    "StoreOptimizer",
    "Sync",
    "Table",
    "Uniform",
    "Zeros",
    "as_keys",
    "connect",
    "get_include",
]
