"""The listening socket that the built-in transports share."""

import errno
import socket
from collections.abc import Callable
from dataclasses import dataclass

from stepwire.transports._forks import close_in_children
from stepwire.transports._stream import Stream
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

# accept(2) reports a new connection's pending errors as its own. The next one may be sound.
_PASSING = {
    *(errno.EAGAIN, errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENONET, errno.ENOPROTOOPT, errno.EOPNOTSUPP),
    errno.EPROTO,
}
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


def cannot_listen(url: str, cause: OSError, if_busy: str) -> StepwireError:
    if cause.errno == errno.EADDRINUSE:
        return error(Code.ADDRESS_IN_USE, f"{url} is in use; stop what listens there, or {if_busy}")
    return error(Code.CANNOT_LISTEN, f"cannot listen on {url}: {cause}")


@dataclass
class SocketListener:
    listening: socket.socket
    url: str
    private: bool
    wrap: Callable[[socket.socket], Stream]

    def __post_init__(self) -> None:
        close_in_children(self.listening).setblocking(False)

    def fileno(self) -> int:
        return self.listening.fileno()

    def accept(self) -> Stream | None:
        try:
            accepted, _ = self.listening.accept()
        except OSError as cause:
            if cause.errno in _PASSING:
                return None
            raise
        try:
            return self.wrap(accepted)
        except OSError as cause:
            accepted.close()
            if cause.errno in _SHORTAGES:
                raise
            return None

    def close(self) -> None:
        self.listening.close()
