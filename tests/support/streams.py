"""A plug-in's stream over a connected socket."""

import socket

from stepwire.transports import Stream


class SocketStream(Stream):
    def __init__(self, connected):
        self.socket = connected
        connected.setblocking(False)

    def fileno(self):
        return self.socket.fileno()

    def read(self, size):
        try:
            return self.socket.recv(size)
        except BlockingIOError:
            return None

    def write(self, data):
        try:
            return self.socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0

    def close(self):
        self.socket.close()

    abandon = close
