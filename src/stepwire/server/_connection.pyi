from stepwire.coordinator._steps import Workspace
from stepwire.server._table import ServedTable
from stepwire.transports._link import Link

class Connection:
    number: int
    seats: dict[tuple[ServedTable, int], int]
    dropped: bool
    fault: str | None
    def __init__(
        self, link: Link, number: int, workspace: Workspace, backlog_bytes: int
    ) -> None: ...
    def reply(self, op: int, request: int, status: int, body: bytes) -> None: ...
