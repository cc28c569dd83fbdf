from collections.abc import Callable

from stepwire.server.net._request import Reply, Request
from stepwire.server.net._scratch import Scratch

class Operation: ...

class ControlOperation(Operation):
    def __init__(self, answer: Callable[[Request], Reply], only_reads: bool) -> None: ...

class Dispatcher:
    def __init__(
        self, operations: dict[int, Operation], scratch: Scratch, frame_bytes_max: int
    ) -> None: ...
