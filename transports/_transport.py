"""What a transport provides besides its stream: listening and dialling."""

from typing import Protocol

from stepwire.transports._stream import Stream


class Listener(Protocol):
    url: str
    """What a client would dial."""
    private: bool
    """Whether only this machine can connect, so that no token is needed."""

    def fileno(self) -> int:
        """Readable when accept() may have something."""

    def accept(self) -> Stream | None:
        """Never blocks. A stream that needs more set-up does it as it is read."""

    def close(self) -> None: ...


class Endpoint(Protocol):
    """A URL that a transport has checked."""

    def listen(self, advertise: str | None) -> Listener:
        """`advertise` is the host that clients should dial, if not the one listened on."""

    def dial(self, seconds: float) -> Stream:
        """Raises OSError where trying again may help."""
