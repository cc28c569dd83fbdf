from collections.abc import Callable
from enum import IntEnum

from stepwire.store._store import Store

class Kind(IntEnum):
    NOTE = 1
    TABLE_STEP = 2
    STEP = 3

class LogWriter:
    full_bytes: int
    def __init__(
        self, on_full: Callable[[], object], on_failure: Callable[[OSError], object]
    ) -> None: ...
    def attach(self, fd: int, size: int, sync: bool) -> None: ...
    @property
    def size(self) -> int: ...
    def sync(self) -> None: ...
    def append_note(self, line: bytes, data: bytes = b"") -> None: ...

class StepPart:
    table: int
    stamp: int
    clock: int
    is_skipped: bool

class StepReplayer:
    def read(self, kind: int, body: bytes) -> tuple[int, int, int, int, list[StepPart]]: ...
    def apply(self, part: StepPart, store: Store, dim: int, clock: int) -> None: ...
