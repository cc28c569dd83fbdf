from stepwire.transports._stream import Stream

class Link:
    stream: Stream
    failure: int
    def __init__(self, stream: Stream) -> None: ...
    def send(
        self,
        op: int,
        body: bytes,
        *,
        status: int = 0,
        request: int = 0,
        table: int = 0,
        ticket: int = 0,
    ) -> None: ...
    def receive(self, length_max: int) -> tuple[int, int, bytes] | None: ...
    def events(self) -> int: ...
