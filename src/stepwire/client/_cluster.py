"""The connections to every shard, and the one loop that mends them and tries again."""

import hashlib
import os
import secrets
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct, ValidationError

from stepwire.client._call import Call, call_with_bytes
from stepwire.client._driver import Driver, Outcome
from stepwire.store._settings import TableSettings
from stepwire.transports._handshake import say_hello
from stepwire.transports._link import Link
from stepwire.transports._registry import find_endpoint
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Message, Welcome, decode, encode

_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.005, 0.25
# One attempt to dial and say hello. It gets the least even when the caller's time is nearly up.
_DIAL_SECONDS_MIN = 0.25
_DIAL_SECONDS_MAX = 10.0


class SeatHolder(Protocol):
    def resume(self, shard: int, link: Link) -> None:
        """Tells the shard, on a new connection, that the seat is still in use."""


class Cluster:
    def __init__(self, urls: Sequence[str], token: bytes | None, timeout: float) -> None:
        self.urls = list(urls)
        self.timeout = timeout
        self.id = 1 + secrets.randbits(62)
        # By their tickets.
        self.seats: weakref.WeakValueDictionary[int, SeatHolder] = weakref.WeakValueDictionary()
        self._endpoints = [find_endpoint(url) for url in urls]
        self._token = token
        self._welcomes: dict[int, Welcome] = {}
        self._troubles: dict[int, str] = {}  # Why each broken shard is.
        self._mending = threading.RLock()
        self.driver = Driver(len(urls))
        try:
            self._connect()
        except BaseException:
            self.driver.close()
            raise

    @property
    def welcomes(self) -> list[Welcome]:
        return [self._welcomes[shard] for shard in range(len(self.urls))]

    @property
    def group(self) -> str:
        """Stands for these very servers, in this order."""
        return hashlib.sha256(encode([each.server for each in self.welcomes])).hexdigest()

    def name(self, shard: int) -> str:
        return f"shard {shard} ({self.urls[shard]})"

    def wait(self, call: Call, deadline: float, until_sent: bool = False) -> bool:
        """False if the deadline passes first. The call then stays in flight."""
        pause = 0.0
        while outcome := self.driver.wait(call, deadline, until_sent):
            if outcome == Outcome.WAITING or (pause and time.monotonic() >= deadline):
                return False
            pause = _take_pause(pause, deadline)
            self._mend(deadline)
        return True

    def finish(self, call: Call, what: str, timeout: float | None = None) -> Call:
        """Waits for a call that is given up if it takes too long. Raises unless it succeeds."""
        timeout = self.timeout if timeout is None else timeout
        try:
            self.wait(call, time.monotonic() + timeout)
        finally:
            self.driver.cancel(call)  # From here on, no other thread can bring an answer.
        if call.refused_by >= 0:
            raise self.refusal(call)
        if unanswered := call.unanswered():
            raise self.unreachable(call, what, timeout) or error(
                Code.TIMEOUT,
                f"{self.name(unanswered[0])} did not answer {what} within {timeout:g} s; it may be "
                "stopped or overloaded, or need a longer timeout",
            )
        return call

    def call(
        self,
        op: Op,
        messages: Struct | Sequence[Struct | None],
        tables: Sequence[int] | None = None,
        ticket: int = 0,
    ) -> Call:
        """A call with one message for all shards, or one each (None: that shard is not asked)."""
        each = [messages] * len(self.urls) if isinstance(messages, Struct) else messages
        return call_with_bytes(op, [None if m is None else encode(m) for m in each], tables, ticket)

    def replies(self, call: Call, kind: type[Message]) -> list[Message]:
        return [self.reply(call, shard, kind) for shard in range(len(self.urls))]

    def reply(self, call: Call, shard: int, kind: type[Message]) -> Message:
        try:
            return decode(call.reply(shard), kind)
        except StepwireError as invalid:
            raise self.bad_reply(shard, invalid.message) from None

    def settings(self, shard: int, fields: dict[str, Any]) -> TableSettings:
        """A table's settings, from this shard's reply."""
        try:
            return TableSettings.from_json(fields)
        except ValidationError as invalid:
            raise self.bad_reply(shard, f"not valid settings of a table: {invalid}") from None

    def bad_reply(self, shard: int, fault: str) -> StepwireError:
        return error(
            Code.BAD_FRAME,
            f"cannot understand a reply from {self.name(shard)} ({fault}); check that both sides "
            "run the same release of stepwire",
        )

    def refusal(self, call: Call) -> StepwireError:
        shard = call.refused_by
        message = call.reply(shard).decode(errors="replace")
        prefix = f"{self.name(shard)}: " if len(self.urls) > 1 else ""
        return error(call.status(shard), prefix + message)

    def unreachable(self, call: Call, what: str, timeout: float) -> StepwireError | None:
        """The error for a call that ran out of time because a shard has no connection."""
        broken = self.driver.broken()
        for shard in call.unanswered():
            if shard in broken:
                lost = os.strerror(broken[shard])
                return error(
                    Code.UNREACHABLE,
                    f"the connection to {self.name(shard)} was lost ({lost}), and not mended "
                    f"within {timeout:g} s for {what} ({self._troubles.get(shard, lost)}); check "
                    "that the server is running",
                )
        return None

    def _connect(self) -> None:
        deadline, pause = time.monotonic() + self.timeout, 0.0
        while broken := self.driver.broken():
            if pause and time.monotonic() >= deadline:
                shard = min(broken)
                raise error(
                    Code.UNREACHABLE,
                    f"cannot reach {self.urls[shard]} within {self.timeout:g} s "
                    f"({self._troubles[shard]}); start it with `stepwire serve --listen URL`, or "
                    "check the URL",
                )
            pause = _take_pause(pause, deadline)
            self._mend(deadline)
        if len({welcome.server for welcome in self.welcomes}) < len(self.urls):
            raise error(
                Code.SHARD_MISMATCH,
                f"two of {self.urls} lead to the same server; give one URL for each shard",
            )

    def _mend(self, deadline: float) -> None:
        """Tries once to reach each shard that has no connection."""
        left = deadline - time.monotonic()
        if not self._mending.acquire(timeout=min(max(left, 0), _PAUSE_SECONDS_MAX)):
            return
        try:
            for shard in self.driver.broken():
                self.driver.check_usable()
                self.driver.hang_up(shard)
                left = deadline - time.monotonic()
                try:
                    self._dial(shard, min(max(left, _DIAL_SECONDS_MIN), _DIAL_SECONDS_MAX))
                except OSError as trouble:
                    self._troubles[shard] = trouble.strerror or str(trouble)
                    if time.monotonic() >= deadline:
                        return  # Or each silent shard would add its own attempt to the wait.
                except StepwireError as refusal:
                    # A full server may have yet to notice that our last connection has gone.
                    if refusal.code == "limit_exceeded" and shard in self._welcomes:
                        self._troubles[shard] = refusal.message
                        continue
                    refusal.message = f"cannot connect to {self.urls[shard]}: {refusal.message}"
                    raise
        finally:
            self._mending.release()

    def _dial(self, shard: int, seconds: float) -> None:
        end = time.monotonic() + seconds
        link = Link(self._endpoints[shard].dial(seconds))
        try:
            self._welcomes[shard] = say_hello(link, self._token, end - time.monotonic())
            for reference in self.seats.valuerefs():  # A copy, as other threads open and close.
                if (seat := reference()) is not None:
                    seat.resume(shard, link)
        except BaseException:
            link.stream.close()
            raise
        self._troubles.pop(shard, None)
        self.driver.attach(shard, link)


def _take_pause(seconds: float, deadline: float) -> float:
    """Sleeps between two attempts, and returns how long the next pause should be."""
    if seconds:
        time.sleep(min(seconds, max(deadline - time.monotonic(), 0)))
    return min(max(2 * seconds, _PAUSE_SECONDS_MIN), _PAUSE_SECONDS_MAX)
