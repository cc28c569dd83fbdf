"""Finds the transport for a URL."""

from collections.abc import Callable

from stepwire.transports._transport import Endpoint
from stepwire.transports.rpc._endpoint import TcpEndpoint
from stepwire.transports.shm._endpoint import ShmEndpoint

_SCHEMES: dict[str, Callable[[str], Endpoint]] = {"shm": ShmEndpoint, "tcp": TcpEndpoint}


def find_endpoint(url: str) -> Endpoint:
    scheme, separator, _ = url.partition("://")
    if not separator or scheme.lower() not in _SCHEMES:
        raise ValueError(f"{url!r} is not a server's URL; expected shm://NAME or tcp://HOST:PORT")
    return _SCHEMES[scheme.lower()](url)
