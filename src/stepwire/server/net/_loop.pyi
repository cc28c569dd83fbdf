from collections.abc import Callable

from stepwire.log._writer import LogWriter
from stepwire.server.net._connection import ClientConnection
from stepwire.server.net._dispatch import Dispatcher
from stepwire.server.net._limits import Limits
from stepwire.server.net._scheduler import Scheduler
from stepwire.transports._links import Link

class IdleWork: ...

class Loop:
    def __init__(
        self,
        scheduler: Scheduler,
        dispatcher: Dispatcher,
        limits: Limits,
        *,
        idle_work: IdleWork,
        on_drop: Callable[[ClientConnection], None],
        on_attention: Callable[[], object],
        log_writer: LogWriter | None,
        read_only: str | None,
    ) -> None: ...
    def count_connections(self) -> int: ...
    def admit(self, link: Link) -> None: ...
    def adopt(self, link: Link) -> None: ...
    def run(self) -> None: ...
    def serve_ready(self) -> None: ...
    def close(self) -> None: ...
    def abandon(self) -> None: ...
