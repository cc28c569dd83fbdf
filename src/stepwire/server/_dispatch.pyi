from collections.abc import Callable

from stepwire.server._connection import Connection
from stepwire.server._table import ServedTable

TABLE_POSITION_BITS: int

class Dispatcher:
    def __init__(
        self,
        tables: list[ServedTable | None],
        control: Callable[[Connection, int, int, ServedTable | None, int, bytes], None],
        frame_bytes_max: int,
    ) -> None: ...
