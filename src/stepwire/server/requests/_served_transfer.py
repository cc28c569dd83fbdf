"""What saves, loads and followers have in common on the server."""

import time
from collections.abc import Callable, Sequence

from stepwire.checkpoint._transfer_messages import TABLE_BITS, Progress
from stepwire.server.net._request import Reply, Request, Tagged
from stepwire.server.requests._context import ServerContext
from stepwire.server.snapshots._reader import Reader
from stepwire.wire._codes import Code
from stepwire.wire._errors import error


class ServedTransfer:
    """A transfer belongs to one connection, and ends with that connection."""

    is_patient = False
    """A patient transfer outlasts its client's silence, and for a while its connection."""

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


async def next_part_of(reader: Reader) -> Reply:
    found = await reader.next_part()
    return Tagged(found[0], found[1].data) if found else b""


def position_in(tables: Sequence[object], request: Request) -> int:
    position = request.tag % (1 << TABLE_BITS)
    if position >= len(tables):
        raise error(Code.BAD_REQUEST, f"the transfer has no table {position}")
    return position
