"""One attempt at a save or a load, on every shard."""

import contextlib
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from msgspec import Struct

from stepwire.client._call import Call, call_with_bytes
from stepwire.client._cluster import Cluster
from stepwire.store._progress import progress
from stepwire.wire._codes import Op
from stepwire.wire._errors import StepwireError
from stepwire.wire._messages import encode
from stepwire.wire._transfer_messages import TABLE_BITS, Begin, End, Progress, TableState

_ATTEMPTS = 5
_RETRY_PAUSE_SECONDS = 0.02
# A shard that has nothing to do yet must hear from us within its stall_seconds, which can be 1.
_HEARTBEAT_SECONDS = 0.25
# A server that is not told ends the transfer by itself, so a failure need not wait long for it.
_END_SECONDS_MAX = 5.0
# Each call carries up to a part, or a part's pieces.
_CALLS_PER_SHARD, _CALLS_MAX = 2, 4

Result = TypeVar("Result")


def with_retries(attempt: Callable[[], Result], *passing_codes: str) -> Result:
    """Starts afresh after an interruption, or one of these refusals, a few times."""
    for number in range(1, _ATTEMPTS):
        try:
            return attempt()
        except StepwireError as failure:
            if failure.code not in ("interrupted", *passing_codes):
                raise
        time.sleep(number * _RETRY_PAUSE_SECONDS)
    return attempt()


class Transfer:
    """Leaving its `with` block lets the tables go, and undoes what has not taken effect."""

    def __init__(self, cluster: Cluster, what: str) -> None:
        self.cluster, self.shards, self.what = cluster, len(cluster.urls), what
        self.concluding = False
        self._ticket = (1 + secrets.randbits(63 - TABLE_BITS)) << TABLE_BITS
        self._in_flight: deque[tuple[Call, Callable[[Call], object] | None]] = deque()
        self._in_flight_max = min(_CALLS_PER_SHARD * self.shards, _CALLS_MAX)
        self._beat = time.monotonic()

    def begins(self, tables: Sequence[TableState] = ()) -> list[Begin]:
        group = self.cluster.group
        return [Begin(shard, self.shards, group, list(tables)) for shard in range(self.shards)]

    def ask(self, op: Op, messages: Struct | Sequence[Struct | None] | None = None) -> Call:
        """Waits for the answers to this, and to all that was sent before."""
        self.drain()
        if messages is None:
            call = call_with_bytes(op, [b""] * self.shards, ticket=self._ticket)
        else:
            call = self.cluster.call(op, messages, ticket=self._ticket)
        return self.cluster.finish(call, self.what)

    def conclude(self, op: Op) -> None:
        """Has every shard take the last step, which cannot be undone."""
        self.drain()
        self.concluding = True
        self.ask(op)

    def send(
        self,
        op: Op,
        table: int,
        bodies: list[bytes | None],
        on_reply: Callable[[Call], object] | None = None,
    ) -> None:
        """Waits only until few enough calls are in flight. `table` is a position in the list."""
        if time.monotonic() > self._beat + _HEARTBEAT_SECONDS:
            self._beat = time.monotonic()
            self._start(call_with_bytes(Op.PROGRESS, [b""] * self.shards, None, self._ticket), None)
        self._start(call_with_bytes(op, bodies, None, self._ticket + table), on_reply)
        self.drain(self._in_flight_max - 1)

    def drain(self, calls_left: int = 0) -> None:
        while len(self._in_flight) > calls_left:
            call, on_reply = self._in_flight.popleft()
            self.cluster.finish(call, self.what)
            if on_reply is not None:
                on_reply(call)

    def follow(self, description: str, rows: int) -> None:
        """Waits for the servers to write or read their shares. Each part has the whole timeout."""
        with progress(description, rows) as advance:
            finished, shown = False, 0
            while not finished:
                reports = self.cluster.replies(self.ask(Op.PROGRESS), Progress)
                finished, done = all(r.finished for r in reports), sum(r.rows for r in reports)
                advance(done - shown)
                shown = done

    def _start(self, call: Call, on_reply: Callable[[Call], object] | None) -> None:
        self._in_flight.append((call, on_reply))
        self.cluster.driver.start(call)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(StepwireError):
            while self._in_flight:
                self.cluster.driver.cancel(self._in_flight.pop()[0])
            bodies: list[bytes | None] = [encode(End(self.concluding))] * self.shards
            call = call_with_bytes(Op.END, bodies, ticket=self._ticket)
            self.cluster.finish(call, self.what, min(self.cluster.timeout, _END_SECONDS_MAX))
