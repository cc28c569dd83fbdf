from stepwire.transports._socket_stream import SocketStream

RING_SIZES: list[int]

def segment_bytes(ring_bytes: int) -> int: ...

class ShmStream(SocketStream):
    def map(self, fd: int, is_server: bool) -> None: ...
