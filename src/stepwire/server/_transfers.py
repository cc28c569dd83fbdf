"""The saves and loads in progress. None outlives its connection, or its client's silence."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from stepwire.server._connection import Connection
from stepwire.server._limits import Limits
from stepwire.server._loading import Loading, find_share
from stepwire.server._request import Reply, Request
from stepwire.server._saving import Saving
from stepwire.server._transfer import Surroundings, Transfer
from stepwire.store._native import NativeStorage
from stepwire.store._plugins import only_pulls_and_applies
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._messages import decode
from stepwire.wire._transfer_messages import TABLE_BITS, End, ShareRequest

_REMEMBERED_MAX = 1024

Kind = TypeVar("Kind", bound=Transfer)


class Transfers:
    """A request that is sent again on a new connection is `interrupted`, and its client starts
    afresh. Only a swap or a publish that has taken effect is answered as it was the first time.
    """

    def __init__(self, around: Surroundings, limits: Limits) -> None:
        self._around, self._silence_seconds_max = around, limits.stall_seconds
        self._running_max = limits.transfers
        self._running: dict[int, Transfer] = {}
        self._timers: dict[Transfer, threading.Timer] = {}
        self._completed: deque[int] = deque(maxlen=_REMEMBERED_MAX)
        self.operations: dict[int, Callable[[Request], Reply]] = {
            Op.SAVE: self._save,
            Op.COMPARE: lambda request: self._find(request, Saving).compare(request),
            Op.GET_PART: lambda request: self._find(request, Saving).get_part(request),
            Op.WRITE_SHARE: lambda request: self._find(request, Saving).write_share(request),
            Op.PUBLISH: self._publish,
            Op.LOAD: self._load,
            Op.PUT_PART: lambda request: self._find(request, Loading).put_part(request),
            Op.FIND_SHARE: self._find_share,
            Op.READ_SHARE: lambda request: self._find(request, Loading).read_share(request),
            Op.SWAP: self._swap,
            Op.PROGRESS: lambda request: self._find(request, Transfer).progress(request),
            Op.END: self._end,
        }

    def dropped(self, connection: Connection) -> None:
        for number, transfer in list(self._running.items()):
            if transfer.connection is connection and not transfer.ended:
                self._stop(number)

    def _save(self, request: Request) -> Reply:
        self._make_way(request)
        saving = Saving(self._around, request)
        self._enrol(_number(request), saving)
        return saving.held

    def _load(self, request: Request) -> Reply:
        storage = self._make_way(request)
        self._enrol(_number(request), Loading(self._around, request, storage))
        return b""

    def _find_share(self, request: Request) -> Reply:
        wanted = decode(request.body, ShareRequest)
        self._around.in_background(
            partial(find_share, self._around.directory(wanted.name), wanted.id),
            lambda found: request.respond(found.result),
        )
        return None

    def _publish(self, request: Request) -> Reply:
        if (number := _number(request)) in self._completed:
            return b""
        return self._find(request, Saving).publish(request, lambda: self._completed.append(number))

    def _swap(self, request: Request) -> Reply:
        if (number := _number(request)) in self._completed:
            return b""
        reply = self._find(request, Loading).swap(request)
        self._completed.append(number)
        return reply

    def _end(self, request: Request) -> Reply:
        published = decode(request.body, End).published
        if _number(request) not in self._running:
            return b""
        self._stop(_number(request), published, lambda: request.respond(lambda: b""))
        return None

    def _make_way(self, request: Request) -> NativeStorage:
        if self._around.storage is None:
            raise only_pulls_and_applies("every table of this server")
        if not (number := _number(request)):
            raise error(Code.BAD_REQUEST, "a save or a load needs a ticket in its frame")
        if number in self._running:
            raise self._interrupted()
        if len(self._running) >= self._running_max:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"{self._running_max:,} saves and loads are running already; let one rank do them, "
                "or raise the server's limit transfers",
            )
        return self._around.storage

    def _find(self, request: Request, kind: type[Kind]) -> Kind:
        transfer = self._running.get(_number(request))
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

    def _enrol(self, number: int, transfer: Transfer) -> None:
        self._running[number] = transfer
        self._watch(number, transfer)

    def _watch(self, number: int, transfer: Transfer) -> None:
        """A client that is stopped keeps its connection, and must not hold tables for ever."""
        if transfer.ended:
            return
        left = transfer.heard + self._silence_seconds_max - time.monotonic()
        if left <= 0:
            self._stop(number)
            return
        look_again = partial(self._watch, number, transfer)
        timer = threading.Timer(
            min(left, threading.TIMEOUT_MAX), self._around.loop.post, [look_again]
        )
        timer.name, timer.daemon = "stepwire-timer", True
        self._timers[transfer] = timer
        timer.start()

    def _stop(
        self, number: int, published: bool = True, then: Callable[[], object] = lambda: None
    ) -> None:
        """Unless its client says otherwise, other shards may have published their shares."""

        def forget() -> None:
            self._running.pop(number, None)
            then()

        transfer = self._running[number]
        if timer := self._timers.pop(transfer, None):
            timer.cancel()
        transfer.end(published, forget)


def _number(request: Request) -> int:
    return request.ticket >> TABLE_BITS
