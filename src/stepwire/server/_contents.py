"""The operations on a native table's rows, other than steps and pulls."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np

from stepwire.server._loop import Loop
from stepwire.server._request import Reply, Request
from stepwire.server._table import ServedTable
from stepwire.store._native import NativeStore
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Assign, Digest, Scan, decode, decode_with

_WAITING_BYTES_MAX = 1 << 30
_REQUEST_OVERHEAD_BYTES = 1024


def _native(request: Request) -> NativeStore:
    if not isinstance(store := request.table.store, NativeStore):
        raise error(
            Code.UNSUPPORTED,
            f"table {request.table.steps.name!r} is in a plug-in store, which only pulls and "
            "applies; ask the store through one of the server's handlers",
        )
    return store


def _count_rows(data: bytes, row_bytes: int) -> int:
    if len(data) % row_bytes:
        raise error(Code.BAD_SIZE, f"{len(data):,} bytes do not make rows of {row_bytes:,} each")
    return len(data) // row_bytes


class Contents:
    """While a worker reads a table whole, the changes to that table wait, in order."""

    def __init__(self, loop: Loop, workers: Executor) -> None:
        self._loop, self._workers = loop, workers
        self._being_read: dict[ServedTable, deque[tuple[Request, Callable[[Request], Reply]]]] = {}
        self._waiting_bytes = 0

    def scan(self, request: Request) -> Reply:
        return _native(request).keys_on(decode(request.body, Scan).page).tobytes()

    def assign(self, request: Request) -> Reply:
        store, dim = _native(request), request.table.settings.dim
        if self._has_to_wait(request, self.assign):
            return None
        message, data = decode_with(request.body, Assign)
        count = _count_rows(data, 8 + 4 * dim)
        keys = np.frombuffer(data, np.uint64, count)
        rows = np.frombuffer(data, np.float32, offset=keys.nbytes).reshape(count, dim)
        if not np.isfinite(rows).all():
            raise error(Code.NOT_FINITE, "a row has a NaN or an infinity; nothing was assigned")
        request.table.finish_pulls()
        store.assign(keys, rows, message.replace)
        return b""

    def delete(self, request: Request) -> Reply:
        store = _native(request)
        if self._has_to_wait(request, self.delete):
            return None
        keys = np.frombuffer(request.body, np.uint64, _count_rows(request.body, 8))
        request.table.finish_pulls()
        store.delete(keys)
        return b""

    def digest(self, request: Request) -> Reply:
        store = _native(request)
        # Digests take turns as well, or a stream of them could keep a step waiting for ever.
        if not self._has_to_wait(request, self.digest):
            work = self._workers.submit(store.digest)
            request.table.steps.pause()
            self._being_read[request.table] = deque()
            work.add_done_callback(lambda _: self._loop.post(lambda: self._digested(request, work)))
        return None

    def _digested(self, request: Request, work: Future[tuple[int, int]]) -> None:
        waiting = self._being_read.pop(request.table)
        request.table.steps.resume()
        request.respond(lambda: Digest(*work.result()))
        while waiting and request.table not in self._being_read:
            later, operation = waiting.popleft()
            self._waiting_bytes -= len(later.body) + _REQUEST_OVERHEAD_BYTES
            if not later.connection.dropped:  # Its client sends it again.
                later.respond(partial(operation, later))
        if waiting:
            self._being_read[request.table] = waiting

    def _has_to_wait(self, request: Request, operation: Callable[[Request], Reply]) -> bool:
        if (waiting := self._being_read.get(request.table)) is None:
            return False
        if self._waiting_bytes > _WAITING_BYTES_MAX:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"over {_WAITING_BYTES_MAX:,} bytes of requests wait for a digest; try again later",
            )
        self._waiting_bytes += len(request.body) + _REQUEST_OVERHEAD_BYTES
        waiting.append((request, operation))
        return True
