"""A save or a load, on every shard."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

from msgspec import Struct

from stepwire._disk._progress import progress
from stepwire.checkpoint._transfer_messages import TABLE_BITS, End, Place, Progress
from stepwire.client.rpc._call import Call, call_with_bytes
from stepwire.client.rpc._cluster import Cluster
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error

_ATTEMPTS = 5
_RETRY_PAUSE_SECONDS = 0.02
# A shard that has nothing to do yet must hear from us within its stall_seconds, which can be 1.
_HEARTBEAT_SECONDS = 0.25
# A server that is not told ends the transfer by itself, so a failure need not wait long for it.
_END_SECONDS_MAX = 5.0
# Each call carries up to a part, or a part's pieces.
_CALLS_PER_SHARD, _CALLS_MAX = 2, 4


class Transfer:
    """Each `with` block is one attempt. Its end lets the tables go, and undoes what is unfinished.

    Each answer earns the next request a whole timeout. A refusal or a new attempt earns nothing.
    """

    def __init__(self, cluster: Cluster, what: str) -> None:
        self.cluster, self.shards, self.what = cluster, len(cluster.urls), what
        self.has_concluded = False
        """Some attempt has told the shards to take its last step."""
        self.has_discarded = False
        """Some attempt has told the shards to drop the tables that it loads."""
        self.has_saved = False
        """The checkpoint is whole and in place."""

        self.is_fixed = False
        """The caller has been told the step, so no other attempt may follow."""
        self.on_fixed: Callable[[], object] | None = None
        self._in_flight: deque[tuple[Call, Callable[[Call], object] | None]] = deque()
        self._in_flight_max = min(_CALLS_PER_SHARD * self.shards, _CALLS_MAX)
        self._deadline, self._was_answered = cluster.deadline(), True
        self._transfer_id, self._concluding, self._beat = 0, False, 0.0  # Each attempt has its own.

    def retry(self, attempt: Callable[[Self], None], *passing_codes: str) -> None:
        """Starts afresh after an interruption, or one of these refusals, a few times."""
        for number in range(1, _ATTEMPTS + 1):
            try:
                attempt(self)
                return
            except StepwireError as failure:
                is_late = not self._was_answered and self._deadline.has_passed
                is_final = failure.code not in ("interrupted", *passing_codes)
                if is_final or is_late or self.is_fixed or number == _ATTEMPTS:
                    raise
            time.sleep(number * _RETRY_PAUSE_SECONDS)

    def fix(self) -> None:
        """Says that the snapshots are taken."""
        if self.on_fixed is not None:
            self.is_fixed = True
            self.on_fixed()

    def places(self) -> list[tuple[int, int, str]]:
        """The fields of each shard's `Place`."""
        group = self.cluster.group
        return [(shard, self.shards, group) for shard in range(self.shards)]

    def ask(
        self,
        op: Op,
        messages: Struct | Sequence[Struct | None] | None = None,
        table_ids: Sequence[int] | None = None,
    ) -> Call:
        """Waits for the answers to this, and to all that was sent before."""
        self.drain()
        if messages is None:
            call = call_with_bytes(op, [b""] * self.shards, tag=self._transfer_id)
        else:
            call = self.cluster.call(op, messages, table_ids, self._transfer_id)
        return self._finish(call)

    def begin(self, op: Op, each: Sequence[Place], table_ids: Sequence[int] | None = None) -> None:
        """The first shard goes first, so that it decides between clients that race."""
        first, *others = each
        self.ask(op, [first, *[None] * len(others)], table_ids)
        if others:
            self.ask(op, [None, *others], table_ids)
        if self.cluster.group != first.group:
            raise error(Code.INTERRUPTED, f"a server was restarted as {self.what} began; try again")

    def conclude(self, op: Op) -> None:
        """Has every shard take the last step, which cannot be undone."""
        self.drain()
        self._concluding = self.has_concluded = True
        self.ask(op)

    def send(
        self,
        op: Op,
        table: int,
        bodies: list[bytes | None],
        on_reply: Callable[[Call], object] | None = None,
    ) -> None:
        """Waits only until few enough calls are in flight. `table` is a position in the list."""
        self.beat()
        self._start(call_with_bytes(op, bodies, None, self._transfer_id + table), on_reply)
        self.drain(self._in_flight_max - 1)

    def beat(self) -> None:
        """Now and then tells every shard that the transfer is making progress."""
        if time.monotonic() > self._beat + _HEARTBEAT_SECONDS:
            self._beat = time.monotonic()
            self.drain(self._in_flight_max - 1)
            self._start(
                call_with_bytes(Op.PROGRESS, [b""] * self.shards, None, self._transfer_id), None
            )

    def drain(self, calls_left: int = 0) -> None:
        while len(self._in_flight) > calls_left:
            call, on_reply = self._in_flight.popleft()
            self._finish(call)
            if on_reply is not None:
                on_reply(call)

    def await_shares(self, description: str, rows: int) -> None:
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

    def _finish(self, call: Call) -> Call:
        self._renew_deadline()
        self.cluster.finish(call, self.what, self._deadline)
        self._was_answered = True
        return call

    def _renew_deadline(self) -> None:
        if self._was_answered:
            self._deadline, self._was_answered = self.cluster.deadline(), False

    def __enter__(self) -> Self:
        self._transfer_id = (1 + secrets.randbits(63 - TABLE_BITS)) << TABLE_BITS
        self._concluding, self._beat = False, time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        while self._in_flight:
            self.cluster.driver.cancel(self._in_flight.pop()[0])
        was_answered = self._was_answered
        self._renew_deadline()
        until = min(time.monotonic() + _END_SECONDS_MAX, self._deadline.with_overtime().at)
        ends = [End(self._concluding, self.has_saved)] * self.shards
        self._was_answered = (
            self.cluster.tell(Op.END, ends, None, self._transfer_id, until) and was_answered
        )
