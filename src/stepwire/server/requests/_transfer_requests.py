"""The saves, loads and followers in progress. None outlasts its client by long."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from stepwire.server.net._connection import ClientConnection
from stepwire.server.net._limits import Limits
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._change_feed import ChangeFeed
from stepwire.server.requests._load_transfer import LoadTransfer, find_share
from stepwire.server.requests._save_transfer import SaveTransfer
from stepwire.server.requests._served_transfer import ServedTransfer, ServerContext
from stepwire.store._native import NativeStorage
from stepwire.store._plugins import needs_native_table
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._messages import decode
from stepwire.wire._transfer_messages import TABLE_BITS, End, Follow, ShareRequest

_REMEMBERED_MAX = 1024

Kind = TypeVar("Kind", bound=ServedTransfer)


class Transfers:
    """A request that is sent again on a new connection is `interrupted`, and its client starts
    afresh. Only a swap or a publish that has taken effect is answered as it was the first time.
    """

    def __init__(self, context: ServerContext, limits: Limits) -> None:
        self._context, self._silence_seconds_max = context, limits.stall_seconds
        self._running_max = limits.transfers
        self._running: dict[int, ServedTransfer] = {}
        self._completed: deque[int] = deque(maxlen=_REMEMBERED_MAX)
        self.operations: dict[int, Callable[[Request], Reply]] = {
            Op.SAVE: self._save,
            Op.REWIND: lambda request: self._find(request, SaveTransfer).rewind(request),
            Op.COMPARE: lambda request: self._find(request, SaveTransfer).compare(request),
            Op.GET_PART: lambda request: self._find(request, SaveTransfer).get_part(request),
            Op.NEXT_PART: self._next_part,
            Op.DIGEST_SNAPSHOT: lambda request: self._find(request, SaveTransfer).digest(request),
            Op.FOLLOW: self._follow,
            Op.DISCARD: lambda request: self._find(request, LoadTransfer).discard_old(request),
            Op.WRITE_SHARE: lambda request: self._find(request, SaveTransfer).write_share(request),
            Op.PUBLISH: self._publish,
            Op.LOAD: self._load,
            Op.PUT_PART: lambda request: self._find(request, LoadTransfer).put_part(request),
            Op.FIND_SHARE: self._find_share,
            Op.READ_SHARE: lambda request: self._find(request, LoadTransfer).read_share(request),
            Op.SWAP: self._swap,
            Op.PROGRESS: lambda request: self._find(request, ServedTransfer).progress(request),
            Op.END: self._end,
        }

    def dropped(self, connection: ClientConnection) -> None:
        for number, transfer in list(self._running.items()):
            if transfer.connection is not connection or transfer.ended:
                continue
            if isinstance(transfer, SaveTransfer) and transfer.begin.is_listing:
                transfer.heard = time.monotonic()
            else:
                self._stop(number)

    def _save(self, request: Request) -> Reply:
        self._make_way(request)
        saving = SaveTransfer(self._context, request)
        self._enrol(_number(request), saving)
        return saving.held

    def _follow(self, request: Request) -> Reply:
        if (wanted := decode(request.body, Follow)).is_first:
            self._make_way(request)
            self._enrol(_number(request), ChangeFeed(self._context, request))
        return self._find(request, ChangeFeed).follow(request, wanted)

    def _next_part(self, request: Request) -> Reply:
        transfer = self._find(request, ServedTransfer)
        if not isinstance(transfer, SaveTransfer | ChangeFeed):
            raise error(Code.BAD_REQUEST, "a load has no parts to give")
        return transfer.next_part(request)

    def _load(self, request: Request) -> Reply:
        storage = self._make_way(request)
        self._enrol(_number(request), LoadTransfer(self._context, request, storage))
        return b""

    def _find_share(self, request: Request) -> Reply:
        wanted = decode(request.body, ShareRequest)
        self._context.in_background(
            partial(find_share, self._context.directory(wanted.name), wanted.id),
            lambda found: request.respond(found.result),
        )
        return None

    def _publish(self, request: Request) -> Reply:
        if (number := _number(request)) in self._completed:
            return b""
        return self._find(request, SaveTransfer).publish(
            request, lambda: self._completed.append(number)
        )

    def _swap(self, request: Request) -> Reply:
        if (number := _number(request)) in self._completed:
            return b""
        # The log keeps each table's last load, so this holds after a restart too.
        if number and any(
            each.load >> TABLE_BITS == number for each in self._context.catalog.tables
        ):
            return b""
        reply = self._find(request, LoadTransfer).swap(request)
        self._completed.append(number)
        return reply

    def _end(self, request: Request) -> Reply:
        published = decode(request.body, End).published
        if _number(request) not in self._running:
            return b""
        self._stop(_number(request), published, lambda: request.respond(lambda: b""))
        return None

    def _make_way(self, request: Request) -> NativeStorage:
        if self._context.storage is None:
            raise needs_native_table("every table of this server")
        if not (number := _number(request)):
            raise error(Code.BAD_REQUEST, "a save or a load needs a tag in its frame")
        if number in self._running:
            raise self._interrupted()
        if len(self._running) >= self._running_max:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"{self._running_max:,} saves, loads, listings and followers are running already; "
                "let one rank save, or raise the server's limit transfers",
            )
        return self._context.storage

    def _find(self, request: Request, kind: type[Kind]) -> Kind:
        transfer = self._running.get(_number(request))
        if (
            transfer
            and transfer.is_patient
            and transfer.connection.channel == request.connection.channel
        ):
            transfer.connection = request.connection
        if transfer is None or transfer.ended or transfer.connection is not request.connection:
            raise self._interrupted()
        if not isinstance(transfer, kind):
            raise error(Code.BAD_REQUEST, f"operation {request.op} is not for this transfer")
        transfer.heard = time.monotonic()
        return transfer

    def _interrupted(self) -> Exception:
        return error(
            Code.INTERRUPTED,
            "the server gave up on this save or load, as the connection was lost or the client "
            f"was silent for {self._silence_seconds_max:g} s (its limit stall_seconds); try again",
        )

    def _enrol(self, number: int, transfer: ServedTransfer) -> None:
        self._running[number] = transfer
        self._watch(number)

    def _watch(self, number: int) -> None:
        """A client that is stopped keeps its connection, and must not hold tables for ever."""
        if (transfer := self._running.get(number)) is None or transfer.ended:
            return
        if transfer.is_patient and not transfer.connection.dropped:
            transfer.heard = time.monotonic()
        left = transfer.heard + self._silence_seconds_max - time.monotonic()
        if left > 0:
            self._context.loop.call_later(left, partial(self._watch, number))
        else:
            self._stop(number)

    def _stop(
        self, number: int, published: bool = True, then: Callable[[], object] = lambda: None
    ) -> None:
        """Unless its client says otherwise, other shards may have published their shares."""

        def forget() -> None:
            self._running.pop(number, None)
            then()

        self._running[number].end(published, forget)


def _number(request: Request) -> int:
    return request.tag >> TABLE_BITS
