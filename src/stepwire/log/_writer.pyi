from collections.abc import Callable
from enum import IntEnum

class Kind(IntEnum):
    NOTE = 1
    STEP_OF_FORMAT_1 = 2
    STEP = 3

class Flag(IntEnum):
    SKIPPED = 1
    UNDOABLE = 2

class LogWriter:
    full_bytes: int
    def __init__(
        self, on_full: Callable[[], object], on_failure: Callable[[OSError], object]
    ) -> None: ...
    def attach(self, fd: int, size: int, sync: bool) -> None: ...
    @property
    def size(self) -> int: ...
    def sync(self) -> None: ...
    def abandon(self) -> None: ...
    def append_note(self, line: bytes, data: bytes = b"") -> None: ...
