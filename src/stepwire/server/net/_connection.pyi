from stepwire.coordinator._steps import Workspace
from stepwire.transports._links import Link

class ClientConnection:
    number: int
    channel: int
    seats: dict[tuple[int, int], int]
    dropped: bool
    fault: str | None
    def __init__(
        self, link: Link, number: int, workspace: Workspace, backlog_bytes: int
    ) -> None: ...
    read_only: str | None
    def cut_off(self) -> None: ...
    def accept_area(self) -> bool: ...
    def reply(self, op: int, request: int, status: int, body: bytes, tag: int = 0) -> None: ...
