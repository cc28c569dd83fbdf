"""Joins gRPC's blocking iterators to a stream that never blocks.

A socket pair lies between them. It is the descriptor to sleep on and the bounded buffer at once:
when either side stops reading, the other's writes stop, and so does gRPC's window.
"""

import contextlib
import socket
import threading
from collections.abc import Iterable, Iterator

import grpc

from stepwire.transports import Stream
from stepwire.transports.grpc._service import MESSAGE_BYTES_MAX


class Bridge(Stream):
    """stepwire uses the near end. Two threads use the far end: outgoing() and deliver()."""

    def __init__(self) -> None:
        self._near, self._far = socket.socketpair()
        self._near.setblocking(False)
        self._far.setblocking(True)  # socket.setdefaulttimeout() may have said otherwise.
        # The lock is held while the far end is in use, so that it is never closed under a thread.
        self._taking, self._giving, self._ending = (threading.Lock() for _ in range(3))
        self.ended = threading.Event()

    def fileno(self) -> int:
        return self._near.fileno()

    def read(self, size: int) -> bytes | None:
        try:
            return self._near.recv(min(size, MESSAGE_BYTES_MAX))
        except BlockingIOError:
            return None

    def write(self, data: bytes) -> int:
        try:
            return self._near.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0

    def close(self) -> None:
        with self._near, contextlib.suppress(OSError):
            self._near.shutdown(socket.SHUT_RDWR)

    def abandon(self) -> None:
        self._near.close()
        self._far.close()

    def outgoing(self) -> Iterator[bytes]:
        """Yields what is written, until close() or end()."""
        with contextlib.suppress(OSError):
            while True:
                with self._taking:
                    message = self._far.recv(MESSAGE_BYTES_MAX)
                if not message:
                    return
                yield message

    def deliver(self, messages: Iterable[bytes]) -> None:
        """Makes the peer's messages readable, then the end. After close() they are discarded."""
        with contextlib.suppress(grpc.RpcError):
            for message in messages:
                with self._giving, contextlib.suppress(OSError):
                    self._far.sendall(message, socket.MSG_NOSIGNAL)
        with self._giving, contextlib.suppress(OSError):
            self._far.shutdown(socket.SHUT_WR)

    def end(self) -> None:
        """The call is over: wakes both threads, and closes the far end."""
        with self._ending:
            with contextlib.suppress(OSError):
                self._far.shutdown(socket.SHUT_RDWR)
            with self._taking, self._giving:
                self._far.close()
        self.ended.set()
