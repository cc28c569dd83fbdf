"""The saves, loads and followers in progress. None outlasts its client by long."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from stepwire.checkpoint._description import LiveTable
from stepwire.checkpoint._transfer_messages import TABLE_BITS, End, Follow, Load, ShareRequest
from stepwire.server.net._connection import ClientConnection
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._alter_transfer import AlterTransfer
from stepwire.server.requests._change_feed import ChangeFeed
from stepwire.server.requests._context import ServerContext
from stepwire.server.requests._load_transfer import LoadTransfer, find_share
from stepwire.server.requests._save_transfer import SaveTransfer
from stepwire.server.requests._served_transfer import ServedTransfer
from stepwire.store._capabilities import Capability
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._messages import LOAD_NOTE, Note, decode

_REMEMBERED_MAX = 1024

Kind = TypeVar("Kind", bound=ServedTransfer)


class TransferRequests:
    """A request that is sent again on a new connection is `interrupted`, and its client starts
    afresh. Only a swap or a publish that has taken effect is answered as it was the first time.
    """

    def __init__(self, context: ServerContext) -> None:
        self._context, self._silence_seconds_max = context, context.limits.stall_seconds
        self._running_max = context.limits.transfers
        self._running: dict[int, ServedTransfer] = {}
        self._completed: deque[int] = deque(maxlen=_REMEMBERED_MAX)
        self.reading: dict[Op, Callable[[Request], Reply]] = {
            Op.SAVE: self._save,
            Op.REWIND: partial(self._pass_on, SaveTransfer, SaveTransfer.rewind),
            Op.COMPARE: partial(self._pass_on, SaveTransfer, SaveTransfer.compare),
            Op.DIGEST: partial(self._pass_on, SaveTransfer, SaveTransfer.digest),
            Op.NEXT_PART: self._next_part,
            Op.FOLLOW: self._follow,
            Op.PROGRESS: partial(self._pass_on, ServedTransfer, ServedTransfer.progress),
            Op.END: self._end,
        }
        self.writing: dict[Op, Callable[[Request], Reply]] = {
            Op.WRITE_SHARE: partial(self._pass_on, SaveTransfer, SaveTransfer.write_share),
            Op.PUBLISH: self._publish,
            Op.LOAD: self._load,
            Op.ALTER: self._alter,
            Op.DISCARD: partial(self._pass_on, LoadTransfer, LoadTransfer.discard_old),
            Op.PUT_PART: partial(self._pass_on, LoadTransfer, LoadTransfer.put_part),
            Op.FIND_SHARE: self._find_share,
            Op.READ_SHARE: partial(self._pass_on, LoadTransfer, LoadTransfer.read_share),
            Op.SWAP: self._swap,
        }

    def dropped(self, connection: ClientConnection) -> None:
        for transfer_id, transfer in list(self._running.items()):
            if transfer.connection is not connection or transfer.ended:
                continue
            if isinstance(transfer, SaveTransfer) and transfer.wanted.is_listing:
                transfer.heard = time.monotonic()
            else:
                self._stop(transfer_id)

    def _pass_on(
        self, kind: type[Kind], answer: Callable[[Kind, Request], Reply], request: Request
    ) -> Reply:
        return answer(self._find(request, kind), request)

    def _save(self, request: Request) -> Reply:
        self._make_way(request)
        saving = SaveTransfer(self._context, request)
        self._enrol(_transfer_id(request), saving)
        return saving.tables

    def _follow(self, request: Request) -> Reply:
        if (wanted := decode(request.body, Follow)).tables is not None:
            self._make_way(request)
            self._enrol(_transfer_id(request), ChangeFeed(self._context, request, wanted.tables))
        return self._find(request, ChangeFeed).follow(request, wanted)

    def _next_part(self, request: Request) -> Reply:
        transfer = self._find(request, ServedTransfer)
        if not isinstance(transfer, SaveTransfer | ChangeFeed):
            raise error(Code.BAD_REQUEST, "a load has no parts to give")
        return transfer.next_part(request)

    def _load(self, request: Request) -> Reply:
        self._make_way(request)
        wanted = decode(request.body, Load)
        wanted.tables = [LiveTable.of([table]) for table in wanted.tables]
        wanted.note = Note(f"{LOAD_NOTE}{request.tag}", request.connection.channel)
        self._enrol(_transfer_id(request), LoadTransfer(self._context, request, wanted))
        return b""

    def _alter(self, request: Request) -> Reply:
        self._make_way(request)
        self._enrol(_transfer_id(request), AlterTransfer(self._context, request))
        return b""

    def _find_share(self, request: Request) -> Reply:
        wanted = decode(request.body, ShareRequest)
        self._context.in_background(
            partial(find_share, self._context.directory(wanted.name), wanted.id),
            lambda found: request.respond(found.result),
        )
        return None

    def _publish(self, request: Request) -> Reply:
        if (transfer_id := _transfer_id(request)) in self._completed:
            return b""
        return self._find(request, SaveTransfer).publish(
            request, lambda: self._completed.append(transfer_id)
        )

    def _swap(self, request: Request) -> Reply:
        if (transfer_id := _transfer_id(request)) in self._completed:
            return b""
        # The log keeps each table's last load, so this holds after a restart too.
        if transfer_id and any(
            each.lineage.load >> TABLE_BITS == transfer_id for each in self._context.catalog.tables
        ):
            return b""
        reply = self._find(request, LoadTransfer).swap(request)
        self._completed.append(transfer_id)
        return reply

    def _end(self, request: Request) -> Reply:
        wanted = decode(request.body, End)
        if (transfer := self._running.get(_transfer_id(request))) is None:
            return b""
        if wanted.saved and isinstance(transfer, SaveTransfer):
            transfer.note_saved()
        self._stop(_transfer_id(request), wanted.published, lambda: request.respond(lambda: b""))
        return None

    def _make_way(self, request: Request) -> None:
        catalog = self._context.catalog
        # A listing or a digest names its table, so that a handle to one that was dropped fails.
        name = catalog.with_id(request.table_id).name if request.table_id else None
        catalog.storage.require(Capability.SNAPSHOT, name)
        if not (transfer_id := _transfer_id(request)):
            raise error(Code.BAD_REQUEST, "a save or a load needs an id as its frame's tag")
        if transfer_id in self._running:
            raise self._interrupted()
        # Those who can only read have places of their own, so that they cannot keep a job's.
        rights = request.connection.read_only
        taken = sum(each.connection.read_only == rights for each in self._running.values())
        if taken >= self._running_max:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"{self._running_max:,} saves, loads, listings, digests and followers are running "
                "already; let one rank save, or raise the server's limit transfers",
            )

    def _find(self, request: Request, kind: type[Kind]) -> Kind:
        transfer = self._running.get(_transfer_id(request))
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

    def _enrol(self, transfer_id: int, transfer: ServedTransfer) -> None:
        self._running[transfer_id] = transfer
        self._watch(transfer_id)

    def _watch(self, transfer_id: int) -> None:
        """A client that is stopped keeps its connection, and must not hold tables for ever."""
        if (transfer := self._running.get(transfer_id)) is None or transfer.ended:
            return
        is_a_burden = isinstance(transfer, SaveTransfer) and transfer.lists_old_rows
        if transfer.is_patient and not (transfer.connection.dropped or is_a_burden):
            transfer.heard = time.monotonic()
        left = transfer.heard + self._silence_seconds_max - time.monotonic()
        if left > 0:
            self._context.scheduler.call_later(left, partial(self._watch, transfer_id))
        else:
            self._stop(transfer_id)

    def _stop(
        self, transfer_id: int, published: bool = True, then: Callable[[], object] = lambda: None
    ) -> None:
        """Unless its client says otherwise, other shards may have published their shares."""

        def forget() -> None:
            self._running.pop(transfer_id, None)
            then()

        self._running[transfer_id].end(published, forget)


def _transfer_id(request: Request) -> int:
    return request.tag >> TABLE_BITS
