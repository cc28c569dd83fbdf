"""Makes an endpoint of a plug-in's transport, and stepwire's errors of its exceptions."""

import contextlib
from collections.abc import Iterator
from importlib.metadata import EntryPoint, EntryPoints, entry_points

from stepwire.transports._interface import Transport
from stepwire.transports._links import Link, Listener, cannot_listen
from stepwire.transports.plugins._adapter import link_over, listener_over
from stepwire.transports.plugins._interruptions import is_interruption
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error


def list_plugins() -> EntryPoints:
    return entry_points(group="stepwire.transports")


class PluginEndpoint:
    def __init__(self, entry: EntryPoint, url: str) -> None:
        self._entry, self._url, self._scheme = entry, url, entry.name.lower()
        with self._blaming("load", StepwireError):
            make = entry.load()
        with self._blaming("read the URL", StepwireError, ValueError):
            self._transport: Transport = make(url)
            if not isinstance(self._transport, Transport):
                raise TypeError(f"{self._transport!r} is not a stepwire.transports.Transport")

    def listen(self, advertise: str | None, catch_sigbus: bool = True) -> Listener:
        with self._blaming("listen", StepwireError, ValueError):
            try:
                return listener_over(self._transport.listen(advertise), self._scheme)
            except OSError as cause:
                raise cannot_listen(self._url, cause, "choose another address") from None

    def dial(self, seconds: float) -> Link:
        with self._blaming("dial", StepwireError, ValueError, OSError):
            return link_over(self._transport.dial(seconds), self._scheme)

    @contextlib.contextmanager
    def _blaming(self, action: str, *expected: type[Exception]) -> Iterator[None]:
        try:
            yield
        except expected:
            raise
        except Exception as cause:
            if is_interruption(cause):
                raise
            package = self._entry.dist.name if self._entry.dist else "its package"
            raise error(
                Code.TRANSPORT_UNAVAILABLE,
                f"the {self._scheme}:// plug-in ({self._entry.value}) failed to {action}: "
                f"{cause!r}; reinstall or upgrade {package}",
            ) from cause
