from typing import ClassVar

from stepwire.log._notes import Note
from stepwire.log._writer import LogWriter

class Journal:
    keeps: ClassVar[bool]
    def record(self, note: Note, data: bytes = b"") -> None: ...

class LogJournal(Journal):
    def __init__(self, writer: LogWriter) -> None: ...

class StoreJournal(Journal):
    def record_async_step(self, table: int, step: tuple[int, int, int]) -> bool: ...
