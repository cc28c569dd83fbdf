import socket

from stepwire.transports._stream import Stream

class SocketStream(Stream):
    def __init__(self, connected: socket.socket) -> None: ...
