"""A whole transport plug-in: unix://NAME, on an abstract Unix socket.

docs/reference/transports.md says how to install and test it.
"""

import socket

from stepwire.transports import Listener, Stream, Transport


class UnixStream(Stream):
    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        connected.setblocking(False)

    def fileno(self) -> int:
        return self.socket.fileno()

    def read(self, size: int) -> bytes | None:
        try:
            return self.socket.recv(size)
        except BlockingIOError:
            return None

    def write(self, data: bytes) -> int:
        try:
            return self.socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0

    def close(self) -> None:
        self.socket.close()

    abandon = close


class UnixListener(Listener):
    private = True

    def __init__(self, url: str, address: str) -> None:
        self.url = url
        self.socket = socket.create_server(address, family=socket.AF_UNIX)
        self.socket.setblocking(False)

    def fileno(self) -> int:
        return self.socket.fileno()

    def accept(self) -> UnixStream | None:
        try:
            return UnixStream(self.socket.accept()[0])
        except BlockingIOError:
            return None

    def close(self) -> None:
        self.socket.close()

    abandon = close


class UnixTransport(Transport):
    def __init__(self, url: str) -> None:
        name = url.partition("://")[2]
        if not name:
            raise ValueError(f"{url!r} should look like unix://NAME")
        self.url, self.address = url, "\0" + name

    def listen(self, advertise: str | None) -> UnixListener:
        return UnixListener(self.url, self.address)

    def dial(self, seconds: float) -> UnixStream:
        with socket.socket(socket.AF_UNIX) as dialling:
            dialling.settimeout(seconds)
            dialling.connect(self.address)
            return UnixStream(dialling.dup())
