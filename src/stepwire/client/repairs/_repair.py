"""Freezes every shard, and settles them at one step. docs/internals/protocol.md says why."""

import contextlib
import random
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stepwire.client.repairs._repair_plan import RepairPlan, by_table, make_plan
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._remote_table import RemoteTable, title
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Freeze, Reports, Settle

# An epoch ends in so many random bits, so that one of two repairs that start together wins all.
_TIE_BITS = 16
# Another's repair is given between one and two times this long, and twice that the next time.
_PATIENCE_SECONDS = 0.05
_PATIENCE_SECONDS_MAX = 5.0
_POLL_SECONDS = 0.001

_random = random.SystemRandom()  # Jobs often seed the shared generator alike on every rank.


class Holder(NamedTuple):
    """The seat from which a rank repairs. A rank that has lost it is refused."""

    sessions: list[int]
    rank: int
    ticket: int


class _Goal(NamedTuple):
    is_met: Callable[[RepairPlan, list[Reports]], bool]
    levels: bool = False
    acknowledged: int = 0


class Repair:
    """Each call first looks at the shards, and freezes them only if that is needed."""

    def __init__(self, tables: Sequence[RemoteTable], holder: Holder | None = None) -> None:
        self._tables, self._cluster, self._holder = tables, tables[0].cluster, holder
        self._names = dict.fromkeys(table.name for table in tables)
        self._patience = _PATIENCE_SECONDS
        # Another repair's epoch, and when to give up on it.
        self._watched: tuple[int, float] | None = None

    def before_steps(self, deadline: Deadline, levels: bool) -> RepairPlan:
        """Returns once no step is on only some shards. With `levels`, the tables have one clock.

        If the tables cannot be repaired, the plan's `fault` says why.
        """
        return self._run(_Goal(lambda plan, _: not (plan.changes or plan.fault), levels), deadline)

    def before_own_steps(self, deadline: Deadline) -> StepwireError | None:
        """As before_steps(), for an asynchronous rank, which can train on shards that are apart."""

        def fault_of(plan: RepairPlan) -> StepwireError | None:
            return plan.fault if plan.fault and plan.fault.code != "step_mismatch" else None

        return fault_of(
            self._run(_Goal(lambda plan, _: not (plan.changes or fault_of(plan))), deadline)
        )

    def before_resending(self, deadline: Deadline, acknowledged: int) -> None:
        """Returns once no repair is under way. Shards may be apart, as a step is in flight."""
        if fault := self._run(_Goal(lambda *_: True, acknowledged=acknowledged), deadline).fault:
            raise fault

    def after_session(self, deadline: Deadline) -> None:
        """Undoes a step that is on only some shards, if it can. Otherwise the next open does."""

        def is_met(plan: RepairPlan, replies: list[Reports]) -> bool:
            has_successor = any(each.in_session for reply in replies for each in reply.tables)
            return has_successor or not plan.changes

        with contextlib.suppress(StepwireError):
            self._run(_Goal(is_met), deadline)

    def _run(self, goal: _Goal, deadline: Deadline) -> RepairPlan:
        pause = _POLL_SECONDS
        while True:
            replies = self._freeze(list(self._names), 0, deadline)
            plan = make_plan(replies, self._names, goal.levels, goal.acknowledged)
            if _is_settled(replies) and goal.is_met(plan, replies):
                self._patience, self._watched = _PATIENCE_SECONDS, None
                plan.fault = None  # Shards that are not frozen answer at different moments.
                return plan
            may_repair = not deadline.with_overtime().has_passed and self._is_our_turn(replies)
            if may_repair and (settled := self._attempt(goal, replies, deadline)):
                if settled.fault is not None:
                    return settled
                continue
            if deadline.has_passed:
                raise error(
                    Code.TIMEOUT,
                    f"{title(self._tables)}: another client's repair of the shards did not finish "
                    f"within {deadline.timeout:g} s; a save or a stopped server can hold it up",
                )
            time.sleep(max(min(pause, deadline.at - time.monotonic()), 0))
            pause = min(2 * pause, self._patience)

    def _is_our_turn(self, replies: list[Reports]) -> bool:
        """True unless another's repair is under way, and has yet to take too long."""
        frozen = [each.epoch for reply in replies for each in reply.tables if each.frozen]
        if not frozen:
            return True
        if self._watched is None or self._watched[0] != max(frozen):
            self._watched = max(frozen), time.monotonic() + self._patience * (1 + _random.random())
            self._patience = min(2 * self._patience, _PATIENCE_SECONDS_MAX)
        return time.monotonic() >= self._watched[1]

    def _attempt(
        self, goal: _Goal, replies: list[Reports], deadline: Deadline
    ) -> RepairPlan | None:
        """None if another repair has come in its way."""
        names, asked = set(self._names), set[str]()
        # A shard also freezes the tables that belong with ours, which the others must then hear of.
        while names != asked:
            asked = names
            highest = max((each.epoch for reply in replies for each in reply.tables), default=0)
            epoch = ((highest >> _TIE_BITS) + 1) << _TIE_BITS | _random.getrandbits(_TIE_BITS)
            replies = self._freeze(sorted(asked), epoch, deadline)
            names = asked | by_table(replies).keys()
        if not all(reply.granted for reply in replies):
            return None
        plan = make_plan(replies, self._names, goal.levels, goal.acknowledged)
        call = self._cluster.call(Op.SETTLE, Settle(epoch, plan.targets, plan.changes))
        try:
            self._cluster.finish(call, "a repair", deadline.with_overtime())
        except StepwireError as refusal:
            if refusal.code == "send_again":
                return None
            raise
        return plan

    def _freeze(self, names: list[str], epoch: int, deadline: Deadline) -> list[Reports]:
        cluster = self._cluster
        sessions, rank, ticket = self._holder or Holder([0] * len(cluster.urls), 0, 0)
        each = [Freeze(names, epoch, session, rank) for session in sessions]
        call = cluster.call(Op.FREEZE, each, self._tables[0].ids, ticket)
        cluster.finish(call, f"where {title(self._tables)} stood", deadline.with_overtime())
        return cluster.replies(call, Reports)


def _is_settled(replies: list[Reports]) -> bool:
    return all(
        not shard.frozen and shard.epoch == shards[0].epoch
        for shards in by_table(replies).values()
        for shard in shards
    )
