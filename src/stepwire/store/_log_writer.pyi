from collections.abc import Callable
from enum import IntEnum

from stepwire.store._store import Store

class Kind(IntEnum):
    NOTE = 1
    STEP = 2

class LogWriter:
    full_bytes: int
    def __init__(
        self, on_full: Callable[[], object], on_failure: Callable[[OSError], object]
    ) -> None: ...
    def attach(self, fd: int, size: int, sync: bool) -> None: ...
    @property
    def size(self) -> int: ...
    def append_note(self, line: bytes, data: bytes = b"") -> None: ...

class StepReplayer:
    def read(self, body: bytes) -> tuple[int, int, int, int, int]: ...
    def apply(self, store: Store, dim: int) -> None: ...
