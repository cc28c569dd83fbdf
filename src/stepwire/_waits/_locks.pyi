import threading
from collections.abc import Callable

class Holding:
    def __init__(
        self,
        lock: threading.RLock | threading.Condition,
        deadline: float = ...,
        late: Callable[[], Exception] | None = None,
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
