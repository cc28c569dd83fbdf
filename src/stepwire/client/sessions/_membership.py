"""A rank's seat in a session on every shard: taking it, and giving it up."""

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stepwire.client.checkpoints._altering import refresh
from stepwire.client.repairs._repair import Holder, Repair
from stepwire.client.rpc._call import Call, call_with_bytes
from stepwire.client.rpc._deadline import Deadline, overtime
from stepwire.client.rpc._remote_table import RemoteTable, title
from stepwire.client.rpc._route import Route
from stepwire.client.sessions._awaited import Awaited, Missing
from stepwire.coordinator._opens import step_mismatch
from stepwire.transports._links import Link
from stepwire.wire import Kind
from stepwire.wire import _messages as messages
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error

log = logging.getLogger("stepwire")

# We only send a step after the one before it was acknowledged, so these mean a server fell behind.
_AMNESIA_CODES = ("unknown_session", "out_of_order", "uncommitted_close")


class Joining(NamedTuple):
    tables: list[RemoteTable]
    """The tables are in order of name. The first is the session's lead, and gets its requests."""
    by_name: bool
    terms: messages.Terms
    rank: int
    step: int | None
    timeout: float


class Membership:
    def __init__(self, joining: Joining) -> None:
        self._tables, _, terms, self._rank, step, self._timeout = joining
        self._cluster, self._ids = self._tables[0].cluster, self._tables[0].ids
        self._ticket = 1 + secrets.randbits(62)
        self._can_be_apart = terms.mode == "sync" and len(self._ids) > 1
        self.title = title(self._tables)
        self.route = Route(self._tables)
        self.awaited = Awaited(self._tables, self._rank, terms.world)
        self.partial_steps = range(0)
        request = messages.Open(terms, self._rank, self._cluster.id, step)
        deadline = Deadline.after(self._timeout)
        try:
            opened = self._open_whole_tables(request, deadline)
            if terms.mode != "sync" and len({shard.series for shard in opened}) > 1:
                opened = self._restart(request, deadline)
            # Outside Sync, a shard ignores whole submits, so none may span one of these steps.
            self.shard_steps = frozenset(shard.steps for shard in opened)
            self._repair = Repair(self._tables, Holder(self._sessions, self._rank, self._ticket))
            with self._in_our_terms():
                self.first_step = (
                    self._first_synchronous_step(step, deadline)
                    if terms.mode == "sync"
                    else self._first_own_step(step, deadline)
                )
        except BaseException:
            self.leave(deadline.at)
            raise
        if terms.mode != "sync" and terms.job is None and step is None and self.first_step:
            log.warning(
                "%s: rank %d goes on at step %d of an earlier session that had no job's name "
                "either; if that was another run, give each its own job, or call table.abort() "
                "before you open",
                self.title,
                self._rank,
                self.first_step,
            )
        self._confirmed = self.first_step
        self._cluster.seats[self._ticket] = self

    def _open_whole_tables(
        self, request: messages.Open, deadline: Deadline
    ) -> list[messages.Opened]:
        """Brings the handles up to date. Raises if some table's shards do not belong together."""
        while True:
            opened = self._open(request, deadline)
            for shard, each in enumerate(opened):
                if len(each.lineages) != len(self._tables):
                    raise self._cluster.bad_reply(shard, "an open has other tables")
            found = zip(self._tables, *(shard.lineages for shard in opened), strict=True)
            stale = {table: set(each) for table, *each in found if set(each) != {table.lineage}}
            # An alter that was cut short can only be finished with no rank in its way.
            if is_mixed := any(len(lineages) > 1 for lineages in stale.values()):
                self.leave(deadline.at)
            for table in stale:
                refresh(table, deadline.with_overtime())
            if not is_mixed:
                return opened
            self._ticket = 1 + secrets.randbits(62)

    def _open(self, request: messages.Open, deadline: Deadline) -> list[messages.Opened]:
        """Opens again while some shard still has a session that is over on another."""
        others = [[table.ids[s] for table in self._tables[1:]] for s in range(len(self._ids))]
        while True:
            each = [replace(request, others=ids) for ids in others]
            call = self._cluster.call(Op.OPEN, each, self._ids, self._ticket)
            self._finish(call, "open", deadline, lambda status: status.unclosed, "close")
            opened = self._cluster.replies(call, messages.Opened)
            generations = [shard.generation for shard in opened]
            if min(generations) < request.generation:
                raise self._cluster.bad_reply(generations.index(min(generations)), "an old session")
            if min(generations) == max(generations):
                break
            request = replace(request, generation=max(generations))
        self._sessions = [shard.session for shard in opened]
        self.route.take_seat(self._sessions, self._ticket, self._rank, request.terms)
        return opened

    def _restart(self, request: messages.Open, deadline: Deadline) -> list[messages.Opened]:
        """The shards began this seat's count at different opens, so it must begin again."""
        # The query is refused if another holder has come in between, whose count is the true one.
        self._finish(self.query(0), "open", deadline, lambda _: [], "")
        request.restart, self._ticket = self._ticket, 1 + secrets.randbits(62)
        return self._open(request, deadline)

    def _first_synchronous_step(self, step: int | None, deadline: Deadline) -> int:
        plan = self._repair.before_steps(deadline, levels=step is None)
        self._raise_if_broken(plan.fault, deadline)
        name, clock = min(plan.clocks.items(), key=lambda each: each[1])
        if step is not None and clock - step not in (0, 1):
            raise step_mismatch(f"table {name!r} has committed {clock} steps", self._rank, step)
        for name, clocks in plan.uneven.items():  # Without a `step`, they have been levelled.
            where = f"the shards of table {name!r} have committed {clocks} steps"
            raise step_mismatch(where, self._rank, step or 0)
        for name, clocks in plan.left_apart.items():
            log.warning(
                "the shards of table %r have committed %s steps, and cannot undo the last, as with "
                "a plug-in store. Those that have it will ignore step %d, so send the same batch "
                "again",
                name,
                clocks,
                min(clocks),
            )
        return clock if step is None else step

    def _first_own_step(self, step: int | None, deadline: Deadline) -> int:
        if len(self._ids) > 1:
            self._raise_if_broken(self._repair.before_own_steps(deadline), deadline)
        self.partial_steps = range(min(self.shard_steps), max(self.shard_steps))
        if self.partial_steps:
            log.warning(
                "%s: rank %d's steps %d to %d reached only some shards, which will ignore them "
                "when they come again; send the same batches, or they stay applied in part",
                self.title,
                self._rank,
                self.partial_steps[0],
                self.partial_steps[-1],
            )
        return min(self.shard_steps) if step is None else step

    def _raise_if_broken(self, fault: StepwireError | None, deadline: Deadline) -> None:
        """No rank can train such tables, and their session would be in the way of a drop."""
        if fault is not None:
            self._tell(Op.ABORT, self._aborts(fault.message), deadline.at)
            raise fault

    def await_repair(self, deadline: Deadline, acknowledged: int) -> None:
        """Returns once a step that has met a repair can be sent again."""
        with self._in_our_terms():
            self._repair.before_resending(deadline, acknowledged)

    def confirm(self, acknowledged: int, deadline: Deadline) -> None:
        """Tells the shards that all have so many steps, so that none will ever undo them."""
        if (call := self._confirmation(acknowledged)) is not None:
            self._cluster.finish(call, "a flush", deadline)
            self._confirmed = acknowledged

    def _confirmation(self, acknowledged: int) -> Call | None:
        if not self._can_be_apart or acknowledged <= self._confirmed:
            return None
        message = messages.Confirm(self._rank, acknowledged)
        return self._cluster.call(Op.CONFIRM, message, self._ids, self._ticket)

    def resume(self, shard: int, link: Link) -> None:
        query = self.route.bare_payload(shard, Kind.QUERY, 0)
        link.send(Op.STEP, query, table=self._ids[shard], tag=self._ticket)

    def query(self, step: int) -> Call:
        """A call that is answered once `step` is not too far ahead of the slowest rank."""
        return self._bare_call(Kind.QUERY, step)

    def _bare_call(self, kind: Kind, step: int) -> Call:
        shards = range(len(self._sessions))
        payloads: list[bytes | None] = [self.route.bare_payload(s, kind, step) for s in shards]
        return call_with_bytes(Op.STEP, payloads, self._ids, self._ticket)

    def close(self, step: int, deadline: Deadline) -> None:
        call = self._bare_call(Kind.CLOSE, step)
        self._cluster.seats.pop(self._ticket, None)
        try:
            self._finish(call, "close", deadline, lambda status: status.unopened, "open")
        except BaseException:
            self.leave(deadline.at)
            raise

    def abort(self, reason: str, deadline: float, acknowledged: int) -> None:
        """Fails the session everywhere, and undoes a step that only some shards have."""
        aborts = self._aborts(reason)
        if (confirmation := self._confirmation(acknowledged)) is not None:
            with contextlib.suppress(StepwireError):
                self._cluster.driver.start(confirmation)
        # A refusal waits as long as its call may, so that the step is gone when it is raised.
        is_patient = self._can_be_apart and deadline < math.inf
        if self._tell(Op.ABORT, aborts, deadline, is_patient) and self._can_be_apart:
            end = min(deadline, time.monotonic() + self._timeout)
            Repair(self._tables).after_session(Deadline(end, self._timeout))

    def _aborts(self, reason: str) -> list[messages.Abort]:
        reason = reason.encode(errors="backslashreplace").decode()[: messages.REASON_CHARACTERS_MAX]
        return [messages.Abort(each, reason, self._rank) for each in self._sessions]

    def leave(self, deadline: float) -> None:
        """Gives the seat up as a lost connection would, without ending the session."""
        self._tell(Op.LEAVE, [messages.Leave(self._rank)] * len(self._ids), deadline)

    def _tell(
        self, op: Op, each: Sequence[Struct], deadline: float, is_patient: bool = False
    ) -> bool:
        """Tells the shards before an error is raised, in the overtime after this deadline."""
        self._cluster.seats.pop(self._ticket, None)
        start = deadline if is_patient else min(time.monotonic(), deadline)
        until = start + overtime(self._timeout)
        return self._cluster.tell(op, each, self._ids, self._ticket, until)

    def _finish(
        self, call: Call, request: str, deadline: Deadline, missing: Missing, verb: str
    ) -> None:
        late, what = None, f"rank {self._rank}'s {request}"
        try:
            if not self._cluster.wait(call, deadline.at):
                late = self.awaited.overdue(call, what, deadline, missing, verb)
        finally:
            self._cluster.driver.cancel(call)
        if call.refused_by >= 0:
            raise self.refusal(call)
        if late is not None and call.unanswered():
            raise late

    def refusal(self, call: Call) -> StepwireError:
        """The error for a refused call, in the terms of an opened session."""
        return self._translated(self._cluster.refusal(call))

    @contextlib.contextmanager
    def _in_our_terms(self) -> Iterator[None]:
        try:
            yield
        except StepwireError as failure:
            raise self._translated(failure) from None

    def _translated(self, failure: StepwireError) -> StepwireError:
        if failure.code in _AMNESIA_CODES:
            return error(
                Code.STATE_LOST,
                f"the server has lost a session or step that it acknowledged: {failure.message}",
            )
        if failure.code == "session_ended":  # A session ends when all seats close, ours too.
            return error(
                Code.FENCED,
                f"{self.title}: a newer session has taken rank {self._rank}'s seat and closed it; "
                "check that no two processes use the same rank",
            )
        return failure
