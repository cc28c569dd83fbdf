"""Finds out which ranks a wait is held up by, to name them in warnings and errors."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from stepwire.client.rpc._call import Call
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._remote_table import RemoteTable, title
from stepwire.wire._codes import Op
from stepwire.wire._errors import StepTimeout, StepwireError
from stepwire.wire._messages import Status, StatusRequest

log = logging.getLogger("stepwire")

_RANKS_NAMED_MAX = 16
# A rank that waits asks this often, and less often where the whole world would ask too much.
_ASK_SECONDS, _ASKS_A_SECOND_MAX = 0.25, 1000

Missing = Callable[[Status], list[int]]


class Awaited:
    def __init__(self, tables: Sequence[RemoteTable], rank: int, world: int) -> None:
        self._cluster, self._ids, self._title = tables[0].cluster, tables[0].ids, title(tables)
        self._rank, self._world = rank, world

    def wait(self, call: Call, what: str, deadline: float) -> bool:
        """As `Cluster.wait`, and meanwhile warns of each rank whose connection has gone."""
        cluster, named = self._cluster, {self._rank}
        if self._world == 1:
            return cluster.wait(call, deadline)
        pause = max(_ASK_SECONDS, self._world / _ASKS_A_SECOND_MAX)
        while not cluster.wait(call, min(deadline, time.monotonic() + pause)):
            if time.monotonic() >= deadline:
                return False
            if gone := [r for r in self._gone_ranks(call, deadline) if r not in named]:
                named.update(gone)
                log.warning(
                    "%s: rank %d is waiting for %s, and %s lost the connection",
                    self._title,
                    self._rank,
                    what,
                    _have(gone),
                )
        return True

    def overdue(
        self, call: Call | None, what: str, deadline: Deadline, missing: Missing, verb: str
    ) -> StepwireError:
        """The error for a wait that ran out, naming the ranks that its shard is waiting for."""
        what, timeout = f"{self._title}: {what}", deadline.timeout
        if call is not None and (lost := self._cluster.unreachable(call, what, timeout)):
            return lost
        shards = (call and call.unanswered()) or [0]
        shard, status = shards[0], self._status(shards, deadline.with_overtime())
        ranks = missing(status) if status else []
        if status and ranks:
            cause = f"is waiting for {_listed(ranks)} to {verb}"
            if gone := sorted({*ranks} & {*status.disconnected}):
                cause += f" ({_have(gone)} lost the connection)"
        else:
            cause = "is waiting for no rank, but is slow" if status else "does not answer"
        failure = StepTimeout(
            "timeout",
            f"{what} did not finish within {timeout:g} s: {self._cluster.name(shard)} {cause}",
        )
        failure.missing = ranks
        return failure

    def _gone_ranks(self, call: Call, deadline: float) -> list[int]:
        cluster = self._cluster
        for shard in sorted({*call.unanswered()} - cluster.driver.broken().keys())[:1]:
            asking = cluster.call_one(shard, Op.STATUS, StatusRequest(disconnected=True), self._ids)
            try:
                cluster.driver.wait(asking, deadline, briefly=True)
            finally:
                cluster.driver.cancel(asking)
            with contextlib.suppress(StepwireError):
                return cluster.reply(asking, shard, Status).disconnected
        return []

    def _status(self, shards: list[int], deadline: Deadline) -> Status | None:
        """Returns the first shard's status. All are asked, so that the silent ones are noted."""
        asked, request = set(shards), StatusRequest(ranks=True, disconnected=True)
        requests = [request if shard in asked else None for shard in range(len(self._ids))]
        call = self._cluster.call(Op.STATUS, requests, self._ids)
        with contextlib.suppress(StepwireError):
            self._cluster.finish(call, "who is awaited", deadline)
        with contextlib.suppress(StepwireError):
            return self._cluster.reply(call, shards[0], Status)
        return None


def _listed(ranks: list[int]) -> str:
    named = ", ".join(map(str, ranks[:_RANKS_NAMED_MAX]))
    if len(ranks) > _RANKS_NAMED_MAX:
        named += f" and {len(ranks) - _RANKS_NAMED_MAX:,} more"
    return f"ranks {named}" if len(ranks) > 1 else f"rank {named}"


def _have(ranks: list[int]) -> str:
    return f"{_listed(ranks)} {'have' if ranks[1:] else 'has'}"
