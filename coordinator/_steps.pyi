from collections.abc import Callable

from stepwire.coordinator._events import Event

HELD_BYTES_DEFAULT: int

class Workspace:
    held_bytes_max: int
    def __init__(self, held_bytes_max: int) -> None: ...

class Sink:
    failure: str | None

class Steps:
    name: str
    clock: int
    committed: int
    opened: bool
    uneven: bool
    on_event: Callable[[Event], object] | None
    def __init__(self, name: str, dim: int, workspace: Workspace, sink: Sink) -> None: ...
    @property
    def session(self) -> int | None: ...
    def abort(self, session: int, cause: str) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
