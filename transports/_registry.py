"""Finds the transport for a URL."""

import importlib
from collections.abc import Callable

from stepwire.transports._transport import Endpoint
from stepwire.transports.rpc._endpoint import TcpEndpoint
from stepwire.transports.shm._endpoint import ShmEndpoint
from stepwire.wire._codes import Code
from stepwire.wire._errors import error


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


def takes_gil(url: str) -> bool:
    """Whether the URL's transport is a plug-in, whose every read and write runs Python."""
    return url.partition("://")[0].lower() not in ("local", *_BUILT_IN)


def find_endpoint(url: str) -> Endpoint:
    scheme, separator, _ = url.lower().partition("://")
    if separator and scheme in _BUILT_IN:
        return _BUILT_IN[scheme](url)
    # Imported here, so that the built-in transports never wait for importlib.metadata.
    from stepwire.transports._plugin import PluginEndpoint, list_plugins

    plugins = list_plugins()
    entries = {entry.value: entry for entry in plugins if entry.name.lower() == scheme}
    if not separator or not entries:
        schemes = sorted({*_BUILT_IN, *(entry.name.lower() for entry in plugins)})
        raise ValueError(
            f"{url!r} is not a server's URL; expected shm://NAME or tcp://HOST:PORT. The installed "
            f"transports are {', '.join(schemes)}; for another, install its plug-in"
        )
    if len(entries) > 1:
        raise error(
            Code.TRANSPORT_UNAVAILABLE,
            f"several plug-ins claim {scheme}:// ({', '.join(sorted(entries))}); uninstall all "
            "but one",
        )
    return PluginEndpoint(entries.popitem()[1], url)
