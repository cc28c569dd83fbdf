from collections.abc import Callable

from stepwire.server.net._connection import ClientConnection
from stepwire.server.shard._scratch import Scratch
from stepwire.server.shard._served_table import ServedTable

TABLE_POSITION_BITS: int

class Dispatcher:
    def __init__(
        self,
        tables: list[ServedTable | None],
        control: Callable[[ClientConnection, int, int, ServedTable | None, int, bytes], None],
        scratch: Scratch,
        frame_bytes_max: int,
        gone: str,
    ) -> None: ...
