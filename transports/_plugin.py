"""Makes an endpoint of a plug-in's transport, and stepwire's errors of its exceptions."""

import contextlib
import logging
import operator
import time
from collections.abc import Callable, Iterator
from importlib.metadata import EntryPoint, EntryPoints, entry_points

from stepwire.transports._forks import close_in_children
from stepwire.transports._interface import Listener, Transport
from stepwire.transports._interruptions import is_interruption
from stepwire.transports._plugin_stream import PluginStream
from stepwire.transports._sockets import cannot_listen
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

log = logging.getLogger("stepwire")

# A listener whose accept() keeps failing stays readable, and would fill the log.
_PAUSE_SECONDS = 0.1


def list_plugins() -> EntryPoints:
    return entry_points(group="stepwire.transports")


class PluginListener:
    def __init__(self, plugin: Listener, scheme: str) -> None:
        self._plugin, self._scheme, self._open = plugin, scheme, True
        try:
            self.url, self._fd = plugin.url, operator.index(plugin.fileno())
            self.private = plugin.private is True
        except BaseException:
            self.close()
            raise
        close_in_children(self)

    def fileno(self) -> int:
        return self._fd

    def accept(self) -> PluginStream | None:
        try:
            stream = self._plugin.accept()
            return None if stream is None else PluginStream(stream, self._scheme)
        except OSError:
            raise
        except BaseException:  # Even SystemExit: no signal's handler runs on the greeter's thread.
            log.exception("the %s:// plug-in failed to accept a connection", self._scheme)
            time.sleep(_PAUSE_SECONDS)
            return None

    def close(self) -> None:
        self._let_go(self._plugin.close)

    def abandon(self) -> None:
        self._let_go(self._plugin.abandon)

    def _let_go(self, method: Callable[[], None]) -> None:
        if self._open:
            self._open = False
            try:
                method()
            except Exception:
                log.exception("the %s:// plug-in failed to close a listener", self._scheme)


class PluginEndpoint:
    def __init__(self, entry: EntryPoint, url: str) -> None:
        self._entry, self._url, self._scheme = entry, url, entry.name.lower()
        with self._blaming("load", StepwireError):
            make = entry.load()
        with self._blaming("read the URL", StepwireError, ValueError):
            self._transport: Transport = make(url)
            if not isinstance(self._transport, Transport):
                raise TypeError(f"{self._transport!r} is not a stepwire.transports.Transport")

    def listen(self, advertise: str | None) -> PluginListener:
        with self._blaming("listen", StepwireError, ValueError):
            try:
                return PluginListener(self._transport.listen(advertise), self._scheme)
            except OSError as cause:
                raise cannot_listen(self._url, cause, "choose another address") from None

    def dial(self, seconds: float) -> PluginStream:
        with self._blaming("dial", StepwireError, ValueError, OSError):
            return PluginStream(self._transport.dial(seconds), self._scheme)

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
