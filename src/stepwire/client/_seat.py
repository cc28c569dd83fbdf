"""A rank's seat in a session on every shard: taking it, giving it up, and asking who is awaited."""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence

from msgspec import Struct

from stepwire.client._call import Call, call_with_bytes
from stepwire.client._remote import RemoteTable
from stepwire.transports._link import Link
from stepwire.wire import Kind
from stepwire.wire import _messages as messages
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepTimeout, StepwireError, error

# For what is done on the way to raising an error, which a dead server must not hold up.
COURTESY_SECONDS = 1.0
_RANKS_NAMED_MAX = 16
# We only send a step after the one before it was acknowledged, so these mean a server fell behind.
_AMNESIA_CODES = ("unknown_session", "out_of_order", "uncommitted_close")

_Missing = Callable[[messages.Status], list[int]]


class Seat:
    def __init__(
        self, table: RemoteTable, terms: messages.Terms, rank: int, step: int | None, timeout: float
    ) -> None:
        self._table, self._cluster, self._rank = table, table.cluster, rank
        self._ticket = 1 + secrets.randbits(62)
        self.route = table.route()
        request = messages.Open(terms, rank, self._cluster.id, step)
        deadline = time.monotonic() + timeout
        try:
            opened = self._open(request, deadline, timeout)
            if terms.mode != "sync" and len({shard.series for shard in opened}) > 1:
                opened = self._restart(request, deadline, timeout)
            if terms.mode == "sync" and step is None:
                opened = self._level(request, opened, deadline, timeout)
            # Outside Sync. A shard ignores whole submits, so none may span one of these.
            self.shard_steps = frozenset(shard.steps for shard in opened)
            if terms.mode == "sync":
                self.first_step = self._choose_step([shard.clock for shard in opened], step)
            else:
                self.first_step = min(self.shard_steps) if step is None else step
        except BaseException:
            self.leave()
            raise
        self._cluster.seats[self._ticket] = self

    def _open(
        self, request: messages.Open, deadline: float, timeout: float
    ) -> list[messages.Opened]:
        call = self._cluster.call(Op.OPEN, request, self._table.ids, self._ticket)
        what = f"rank {self._rank}'s open"
        self._finish(call, what, deadline, timeout, lambda status: status.unclosed, "close")
        opened = self._cluster.replies(call, messages.Opened)
        self._sessions = [shard.session for shard in opened]
        self.route.take_seat(self._sessions, self._ticket, self._rank, request.terms)
        return opened

    def _restart(
        self, request: messages.Open, deadline: float, timeout: float
    ) -> list[messages.Opened]:
        """The shards began this seat's count at different opens, so it must begin again."""
        # Unless another holder has come between the shards' answers, and its count is the true one.
        what = f"rank {self._rank}'s open"
        self._finish(self.query(0), what, deadline, timeout, lambda _: [], "")
        request.restart, self._ticket = self._ticket, 1 + secrets.randbits(62)
        return self._open(request, deadline, timeout)

    def _level(
        self, request: messages.Open, opened: list[messages.Opened], deadline: float, timeout: float
    ) -> list[messages.Opened]:
        """A shard that an asynchronous job left ahead must not take our first step for a repeat."""
        request.level = max((shard.clock for shard in opened if shard.uneven), default=0)
        if all(shard.clock >= request.level for shard in opened):
            return opened
        return self._open(request, deadline, timeout)

    def _choose_step(self, clocks: list[int], step: int | None) -> int:
        if step is None and max(clocks) > min(clocks) + 1:
            raise error(
                Code.STEP_MISMATCH,
                f"the shards of table {self._table.name!r} have committed {clocks} steps, and a "
                "session needs them within one step of each other",
            )
        return min(clocks) if step is None else step

    def resume(self, shard: int, link: Link) -> None:
        query = self.route.bare_payload(shard, Kind.QUERY, 0)
        link.send(Op.COMMIT, query, table=self._table.ids[shard], ticket=self._ticket)

    def query(self, step: int) -> Call:
        """A call that is answered once `step` is not too far ahead of the slowest rank."""
        return self._bare_call(Kind.QUERY, step)

    def _bare_call(self, kind: Kind, step: int) -> Call:
        shards = range(len(self._sessions))
        payloads: list[bytes | None] = [self.route.bare_payload(s, kind, step) for s in shards]
        return call_with_bytes(Op.COMMIT, payloads, self._table.ids, self._ticket)

    def close(self, step: int, deadline: float, timeout: float) -> None:
        call = self._bare_call(Kind.CLOSE, step)
        self._cluster.seats.pop(self._ticket, None)
        try:
            what = f"rank {self._rank}'s close"
            self._finish(call, what, deadline, timeout, lambda status: status.unopened, "open")
        except BaseException:
            self.leave()
            raise

    def abort(self, reason: str) -> None:
        reason = reason.encode(errors="backslashreplace").decode()[: messages.REASON_CHARACTERS_MAX]
        self._tell(Op.ABORT, [messages.Abort(each, reason, self._rank) for each in self._sessions])

    def leave(self) -> None:
        """Gives the seat up as a lost connection would, without ending the session."""
        self._tell(Op.LEAVE, [messages.Leave(self._rank)] * len(self._table.ids))

    def _tell(self, op: Op, each: Sequence[Struct]) -> None:
        """One call for each shard, so that a dead or refusing one keeps none from hearing.

        What cannot go out soon stays in line, and goes out when the client is next used.
        """
        self._cluster.seats.pop(self._ticket, None)
        calls = [self._ask(shard, op, message) for shard, message in enumerate(each)]
        deadline = time.monotonic() + COURTESY_SECONDS
        with contextlib.suppress(StepwireError):
            for call in calls:
                self._cluster.driver.start(call)
            for call in calls:
                if not self._cluster.wait(call, deadline):
                    break

    def _finish(
        self, call: Call, what: str, deadline: float, timeout: float, missing: _Missing, verb: str
    ) -> None:
        late = None
        try:
            if not self._cluster.wait(call, deadline):
                late = self.overdue(call, what, timeout, missing, verb)
        finally:
            self._cluster.driver.cancel(call)
        if call.refused_by >= 0:
            raise self.refusal(call)
        if late is not None and call.unanswered():
            raise late

    def refusal(self, call: Call) -> StepwireError:
        """The error for a refused call, in the terms of an opened session."""
        failure = self._cluster.refusal(call)
        if failure.code in _AMNESIA_CODES:
            return error(
                Code.STATE_LOST,
                f"the server has lost a session or step that it acknowledged: {failure.message}",
            )
        if failure.code == "session_ended":  # It ends when every seat is closed, ours too.
            return error(
                Code.FENCED,
                f"table {self._table.name!r}: a newer session has taken rank {self._rank}'s seat "
                "and closed it; check that no two processes use the same rank",
            )
        return failure

    def overdue(
        self, call: Call | None, what: str, timeout: float, missing: _Missing, verb: str
    ) -> StepwireError:
        """The error for a wait that ran out, naming the ranks that its shard is waiting for."""
        what = f"table {self._table.name!r}: {what}"
        if call is not None and (lost := self._cluster.unreachable(call, what, timeout)):
            return lost
        shard = 0 if call is None else min(call.unanswered(), default=0)
        status = self._status(shard)
        ranks = missing(status) if status else []
        if ranks:
            named = ", ".join(map(str, ranks[:_RANKS_NAMED_MAX]))
            more = f" and {len(ranks) - _RANKS_NAMED_MAX:,} more" * (len(ranks) > _RANKS_NAMED_MAX)
            cause = f"is waiting for rank{'s' * (len(ranks) > 1)} {named}{more} to {verb}"
        else:
            cause = "is waiting for no rank, but is slow" if status else "does not answer"
        failure = StepTimeout(
            "timeout",
            f"{what} did not finish within {timeout:g} s: {self._cluster.name(shard)} {cause}",
        )
        failure.missing = ranks
        return failure

    def _ask(self, shard: int, op: Op, message: Struct) -> Call:
        requests: list[Struct | None] = [None] * len(self._table.ids)
        requests[shard] = message
        return self._cluster.call(op, requests, self._table.ids, self._ticket)

    def _status(self, shard: int) -> messages.Status | None:
        call = self._ask(shard, Op.STATUS, messages.StatusRequest(ranks=True))
        try:
            self._cluster.finish(call, "who is awaited", COURTESY_SECONDS)
            return self._cluster.reply(call, shard, messages.Status)
        except StepwireError:
            return None
