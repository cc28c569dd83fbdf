from collections.abc import Callable

from stepwire.log._writer import LogWriter
from stepwire.server.shard._journal import Journal

class LogJournal(Journal):
    def __init__(
        self,
        writer: LogWriter,
        on_failure: Callable[[BaseException], object],
        on_new_tables: Callable[[], object],
    ) -> None: ...

class StoreJournal(Journal):
    def record_async_step(
        self,
        lead_id: int,
        step: tuple[int, int, int],
        others: list[tuple[int, int, float, bytes, bytes]],
    ) -> bool: ...
