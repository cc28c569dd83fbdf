"""What saves, loads and followers have in common on the server."""

import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from stepwire.server.net._loop import Loop
from stepwire.server.net._request import Reply, Request
from stepwire.server.net._tasks import Tasks
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._write_barrier import WriteBarrier
from stepwire.server.snapshots._reader import Snapshots
from stepwire.store._native import NativeStorage
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import decode
from stepwire.wire._transfer_messages import TABLE_BITS, Begin, Progress

Item = TypeVar("Item")


@dataclass(frozen=True)
class ServerContext:
    """The pieces of the server that transfers use."""

    catalog: Catalog
    barrier: WriteBarrier
    loop: Loop
    tasks: Tasks
    snapshots: Snapshots
    storage: NativeStorage | None  # None with a plug-in store.
    data_dir: Path | None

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


class ServedTransfer:
    """It belongs to one connection, and ends with it. Only the loop's thread may use it."""

    is_patient = False
    """It outlasts its client's silence, and for a while its connection."""

    def __init__(self, context: ServerContext, request: Request) -> None:
        self.context, self.connection = context, request.connection
        self.heard = time.monotonic()
        self.ended = False
        self._rows = 0
        self._working = False
        self._failure: BaseException | None = None
        self._asking: Request | None = None

    def end(self, published: bool, then: Callable[[], object]) -> None:
        """Undoes what has not taken effect, and calls `then` once that is done."""
        raise NotImplementedError

    def progress(self, request: Request) -> Reply:
        if self._working:
            self._tell()
            self._asking = request
            return None
        return self._report()

    def _start_work(self) -> None:
        self._check_ready()
        self._working = True

    def _advance(self, rows: int) -> None:
        self._rows += rows
        self._tell()

    def _finish_work(self, failure: BaseException | None = None) -> None:
        self._working, self._failure = False, failure
        self._tell()

    def _check_ready(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._working:
            raise error(Code.BAD_REQUEST, "the share is still being written or read")

    def _report(self) -> Progress:
        if self._failure is not None:
            raise self._failure
        return Progress(self._rows, not self._working)

    def _tell(self) -> None:
        asking, self._asking = self._asking, None
        if asking is not None:
            asking.respond(self._report)


def read_begin(context: ServerContext, request: Request) -> Begin:
    begin = decode(request.body, Begin)
    context.catalog.check_place(begin.shard, begin.shards)
    return begin


def position_in(tables: Sequence[object], request: Request) -> int:
    position = request.tag % (1 << TABLE_BITS)
    if position >= len(tables):
        raise error(Code.BAD_REQUEST, f"the transfer has no table {position}")
    return position
