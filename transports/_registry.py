"""Finds the transport for a URL."""

import importlib
from collections.abc import Callable

from stepwire.transports._transport import Endpoint
from stepwire.transports.rpc._endpoint import TcpEndpoint
from stepwire.transports.shm._endpoint import ShmEndpoint


def _rdma_endpoint(url: str) -> Endpoint:
    # Imported on first use, since it needs libibverbs.
    module = importlib.import_module("stepwire.transports.rdma._endpoint")
    endpoint: Endpoint = module.RdmaEndpoint(url)
    return endpoint


_BUILT_IN: dict[str, Callable[[str], Endpoint]] = {
    "shm": ShmEndpoint,
    "tcp": TcpEndpoint,
    "rdma": _rdma_endpoint,
}


def find_endpoint(url: str) -> Endpoint:
    scheme, separator, _ = url.partition("://")
    if not separator or scheme.lower() not in _BUILT_IN:
        raise ValueError(f"{url!r} is not a server's URL; expected shm://NAME or tcp://HOST:PORT")
    return _BUILT_IN[scheme.lower()](url)
