"""The connections to every shard, and the one loop that reconnects and tries again."""

import contextlib
import hashlib
import math
import secrets
import time
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct, ValidationError

from stepwire.client.rpc._buffers import Buffers
from stepwire.client.rpc._call import Call, call_with_bytes
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._dialler import Dialled, Dialler
from stepwire.client.rpc._driver import Outcome
from stepwire.store._settings import TableSettings
from stepwire.transports._links import Link
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Message, Welcome, decode, encode

_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.005, 0.25
# For this long after a shard has let a wait run out, nothing optional waits for it.
_SILENT_SECONDS = 1.0


class Resumable(Protocol):
    def resume(self, shard: int, link: Link) -> None:
        """Tells the shard, on a new connection, that the seat is still in use."""


class Cluster:
    def __init__(self, urls: Sequence[str], token: bytes | None, timeout: float) -> None:
        self.urls = list(urls)
        self.timeout, self._token = timeout, token
        self.id = 1 + secrets.randbits(62)
        # The seats are listed by their tickets.
        self.seats: weakref.WeakValueDictionary[int, Resumable] = weakref.WeakValueDictionary()
        self.loans: dict[int, Call] = {}
        """Each seat's pending step that has borrowed its caller's arrays, by the seat's ticket."""
        self.prefetches: list[Call] = []
        """The prefetches of all seats, which may yet write to their callers' arrays."""
        self._welcomes: dict[int, Welcome] = {}
        self._troubles: dict[int, str] = {}  # Each broken shard has its cause here.
        self._silent_at: dict[int, float] = {}
        self.dialler = Dialler(urls, token)
        self.driver = self.dialler.driver
        try:
            self._connect()
        except BaseException:
            self.dialler.close(0)
            raise
        self.buffers = Buffers(self.driver)

    @property
    def welcomes(self) -> list[Welcome]:
        return [self._welcomes[shard] for shard in range(len(self.urls))]

    @property
    def group(self) -> str:
        """A hash that stands for these very servers, in this order."""
        return hashlib.sha256(encode([each.server for each in self.welcomes])).hexdigest()

    def twin(self) -> "Cluster":
        """Returns a cluster with connections of its own to the same servers."""
        self.driver.check_usable()
        return Cluster(self.urls, self._token, self.timeout)

    def name(self, shard: int) -> str:
        return f"shard {shard} ({self.urls[shard]})"

    def deadline(self) -> Deadline:
        return Deadline.after(self.timeout)

    def wait(self, call: Call, deadline: float, until_sent: bool = False) -> bool:
        """Returns False if the deadline passes first. The call then stays in flight."""
        pauses: dict[int, float] = {}
        while outcome := self.driver.wait(call, deadline, until_sent):
            if outcome == Outcome.WAITING:
                return False
            if not self._reconnect(deadline, pauses) and time.monotonic() >= deadline:
                return False
        return True

    def finish(self, call: Call, what: str, deadline: Deadline | None = None) -> Call:
        """Waits for a call that is given up if it takes too long. Raises unless it succeeds."""
        at, timeout = deadline or self.deadline()
        try:
            self.wait(call, at)
        finally:
            self.driver.cancel(call)  # From here on, no other thread can bring an answer.
        if call.refused_by >= 0:
            raise self.refusal(call)
        if unanswered := call.unanswered():
            self._note_silence(call)
            raise self.unreachable(call, what, timeout) or error(
                Code.TIMEOUT,
                f"{self.name(unanswered[0])} did not answer {what} within {timeout:g} s; it may be "
                "stopped or overloaded, or need a longer timeout",
            )
        return call

    def tell(
        self,
        op: Op,
        each: Sequence[Struct],
        tables: Sequence[int] | None,
        tag: int,
        until: float,
    ) -> bool:
        """Sends each shard its own call, so that a dead or refusing one keeps none from hearing.

        True if all have answered. What cannot go out in time stays in line, and goes out when the
        client is next used.
        """
        calls = [
            self.call_one(shard, op, message, tables, tag) for shard, message in enumerate(each)
        ]
        recently = time.monotonic() - _SILENT_SECONDS
        with contextlib.suppress(StepwireError):
            for call in calls:
                self.driver.start(call)
            for shard, call in enumerate(calls):
                is_silent = self._silent_at.get(shard, -math.inf) > recently
                if not is_silent and not self.wait(call, until):
                    self._note_silence(call)
        return all(call.done for call in calls)

    def call(
        self,
        op: Op,
        messages: Struct | Sequence[Struct | None],
        tables: Sequence[int] | None = None,
        tag: int = 0,
    ) -> Call:
        """A call with one message for all shards, or one each (None: that shard is not asked)."""
        each = [messages] * len(self.urls) if isinstance(messages, Struct) else messages
        return call_with_bytes(op, [None if m is None else encode(m) for m in each], tables, tag)

    def call_one(
        self,
        shard: int,
        op: Op,
        message: Struct,
        tables: Sequence[int] | None = None,
        tag: int = 0,
    ) -> Call:
        """A call that asks one shard alone."""
        each: list[Struct | None] = [None] * len(self.urls)
        each[shard] = message
        return self.call(op, each, tables, tag)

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
                self._silent_at[shard] = time.monotonic()
                return error(
                    Code.UNREACHABLE,
                    f"the connection to {self.name(shard)} was lost ({broken[shard]}), and not "
                    f"mended within {timeout:g} s for {what} ({self._trouble(shard)}); "
                    "check that the server is running",
                )
        return None

    def _note_silence(self, call: Call) -> None:
        self._silent_at |= dict.fromkeys(call.unanswered(), time.monotonic())

    def _trouble(self, shard: int) -> str:
        return self._troubles.get(shard) or self.dialler.waits_for(shard)

    def _connect(self) -> None:
        # The overtime lets a first attempt succeed, or say why not, however short the timeout is.
        deadline, pauses = self.deadline(), dict[int, float]()
        while self.driver.broken():
            end = deadline if self._troubles else deadline.with_overtime()
            if not self._reconnect(deadline.at, pauses, end.at) and end.has_passed:
                shard = min(self.driver.broken())
                raise error(
                    Code.UNREACHABLE,
                    f"cannot reach {self.urls[shard]} within {self.timeout:g} s "
                    f"({self._trouble(shard)}); start it with `stepwire serve --listen URL`, or "
                    "check the URL",
                )
        if len({welcome.server for welcome in self.welcomes}) < len(self.urls):
            raise error(
                Code.SHARD_MISMATCH,
                f"two of {self.urls} lead to the same server; give one URL for each shard",
            )

    def _reconnect(self, deadline: float, pauses: dict[int, float], end: float = 0) -> bool:
        """Dials each shard that has no connection, and waits a little. True if one has got one.

        `pauses` has how long each shard's next attempt waits, which grows with every attempt.
        With `end`, the call may wait that long for attempts that began before the deadline.
        """
        with self.dialler.changed:
            self.driver.check_usable()
            if not (broken := self.driver.broken()):
                return False
            for shard in broken:
                pause = pauses.get(shard, 0.0)
                # A connection that keeps breaking must not keep a call going past its deadline.
                may_dial = not pause or time.monotonic() < deadline
                if may_dial and self.dialler.start(shard, pause, deadline):
                    pauses[shard] = min(max(2 * pause, _PAUSE_SECONDS_MIN), _PAUSE_SECONDS_MAX)
            taken = self.dialler.wait(max(deadline, end))
            return taken is not None and self._attach(*taken)

    def _attach(self, shard: int, outcome: Dialled) -> bool:
        if isinstance(outcome, StepwireError) and not isinstance(outcome, OSError):
            # A full server may have yet to notice that our last connection has gone.
            if outcome.code != "limit_exceeded" or shard not in self._welcomes:
                outcome.message = f"cannot connect to {self.urls[shard]}: {outcome.message}"
                raise outcome
            self._troubles[shard] = outcome.message
        elif isinstance(outcome, OSError):
            self._troubles[shard] = outcome.strerror or str(outcome)
        elif isinstance(outcome, BaseException):
            raise outcome
        elif shard not in self.driver.broken():  # Ctrl-C can leave a shard with two attempts.
            outcome[0].close()
        else:
            link, self._welcomes[shard] = outcome
            try:
                # valuerefs() makes a copy, which other threads' opens and closes leave alone.
                for reference in self.seats.valuerefs():
                    if (seat := reference()) is not None:
                        seat.resume(shard, link)
            except BaseException:
                link.close()
                raise
            self._troubles.pop(shard, None)
            self._silent_at.pop(shard, None)
            self.driver.attach(shard, link)
            return True
        return False
