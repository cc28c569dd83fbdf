"""The public interface of a transport written in Python."""

import select
from abc import ABC, abstractmethod

from stepwire.transports.hello._users import socket_peer_user


class Stream(ABC):
    """One connection: bytes in both directions, reliable and in order.

    One thread uses it at a time, though not always the same one. Nothing here may block, because a
    server has one thread for all its connections. Raise `OSError` when the peer has gone.
    """

    @abstractmethod
    def fileno(self) -> int:
        """The descriptor to sleep on, which epoll must accept. It never changes."""

    @abstractmethod
    def read(self, size: int) -> bytes | None:
        """Up to `size` bytes; None if none have come yet; b"" once the peer has closed."""

    @abstractmethod
    def write(self, data: bytes) -> int:
        """Takes a prefix of `data`, and returns its length: 0 if there is no room yet.

        What it takes must reach the peer without further calls, and wait in a bounded buffer.
        """

    def events(self, writing: bool) -> int:
        """The poll events that end a wait to read or, if `writing`, to read or write.

        It is called before each sleep, and 0 means not to sleep. The default suits a socket.
        """
        return select.POLLIN | select.POLLOUT if writing else select.POLLIN

    def peer_user(self) -> int | None:
        """The id of the user of this machine who has dialled, or None if that cannot be told.

        A server with no token admits only its own. The default suits an accepted TCP or Unix
        socket, and gives None for any other descriptor.
        """
        return socket_peer_user(self.fileno())

    @abstractmethod
    def close(self) -> None:
        """Ends the connection. The peer still reads what was written, then the end."""

    @abstractmethod
    def abandon(self) -> None:
        """In a forked child, in place of close(): frees descriptors, unnoticed by the peer."""


class Listener(ABC):
    """An address that a server listens on."""

    url: str
    """What a client would dial, with the real port."""
    private: bool = False
    """True only if no other machine can connect. Otherwise the server needs a token."""

    @abstractmethod
    def fileno(self) -> int:
        """A descriptor that is readable while accept() has a connection to give."""

    @abstractmethod
    def accept(self) -> Stream | None:
        """The next connection, if there is one. It must not block, so reads finish any set-up."""

    @abstractmethod
    def close(self) -> None:
        """Frees the address. A server closes its streams first."""

    @abstractmethod
    def abandon(self) -> None:
        """In a forked child, in place of close(): frees descriptors, unnoticed by the parent."""


class Transport(ABC):
    """One URL of a plug-in's scheme. Its entry point is called with that URL.

    The constructor does no I/O on the network. For exceptions, see docs/reference/transports.md.
    """

    @abstractmethod
    def listen(self, advertise: str | None) -> Listener:
        """`advertise` is the host for the listener's `url`, if not the one listened on.

        Raises `OSError` if the address cannot be had, with `EADDRINUSE` if it is taken.
        """

    @abstractmethod
    def dial(self, seconds: float) -> Stream:
        """Connects, blocking for at most `seconds`. After an `OSError` the client tries again."""
