"""Finds the transport for a URL."""

from collections.abc import Callable
from typing import Protocol

from stepwire.transports._links import BuiltInEndpoint, Link, Listener
from stepwire.transports._urls import with_ascii_host
from stepwire.transports.shm._endpoint import ShmEndpoint
from stepwire.wire._codes import Code
from stepwire.wire._errors import error


class Endpoint(Protocol):
    """A URL that its transport has checked."""

    def listen(self, advertise: str | None, catch_sigbus: bool = True) -> Listener:
        """`advertise` is the host that peers should dial, if not the one listened on."""

    def dial(self, seconds: float) -> Link:
        """Makes one attempt, and raises OSError where another may succeed."""


_BUILT_IN: dict[str, Callable[[str], Endpoint]] = {
    "shm": ShmEndpoint,
    "tcp": BuiltInEndpoint,
    "rdma": BuiltInEndpoint,
}


def takes_gil(url: str) -> bool:
    """Whether the URL's transport is a plug-in, whose every read and write runs Python."""
    return url.partition("://")[0].lower() not in ("local", *_BUILT_IN)


def find_endpoint(url: str) -> Endpoint:
    scheme, separator, _ = url.lower().partition("://")
    if separator and scheme in _BUILT_IN:
        return _BUILT_IN[scheme](with_ascii_host(url))
    # Imported here, so that the built-in transports never wait for importlib.metadata.
    from stepwire.transports.plugins._endpoint import PluginEndpoint, list_plugins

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
