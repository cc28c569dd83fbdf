"""The parts of a server that its operations use."""

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from stepwire.server.net._limits import Limits
from stepwire.server.net._request import Reply, Request
from stepwire.server.net._scheduler import Scheduler
from stepwire.server.net._tasks import Tasks
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._shard import Shard
from stepwire.server.shard._write_barrier import WriteBarrier
from stepwire.server.snapshots._pre_images import PreImageBound
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._stats_messages import Stoppage

Item = TypeVar("Item")


@dataclass(frozen=True)
class ServerContext:
    shard: Shard
    barrier: WriteBarrier
    pre_images: PreImageBound
    scheduler: Scheduler
    tasks: Tasks
    limits: Limits
    data_dir: Path | None
    stoppage: Callable[[], Stoppage | None]
    """Why this server has stopped following, if it has."""
    is_connected: Callable[[int], bool]
    """Whether the channel with this id has a connection."""

    @property
    def catalog(self) -> Catalog:
        return self.shard.catalog

    def directory(self, checkpoint_name: str) -> Path:
        if self.data_dir is None:
            raise error(
                Code.UNSUPPORTED,
                "this server has nowhere to keep checkpoints; start it with --data-dir, or use "
                "client.save() and client.load()",
            )
        return self.data_dir / "checkpoints" / checkpoint_name

    def in_background(
        self, work: Callable[[], Item], done: Callable[[Future[Item]], object]
    ) -> None:
        """Has another thread run `work`, and then the loop call `done`."""
        self.tasks.start(self.tasks.in_background(work)).add_done_callback(done)

    def respond_later(self, request: Request, work: Coroutine[Any, Any, Reply]) -> None:
        self.tasks.start(work).add_done_callback(lambda outcome: request.respond(outcome.result))
