"""One table across the shards: finding or creating it, and asking about it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from msgspec.structs import replace

from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._deadline import Deadline
from stepwire.store._settings import TableSettings
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import (
    Lineage,
    Report,
    Status,
    StatusRequest,
    TableReply,
    TableRequest,
)

# The shards of a load that is going well swap within moments of each other.
_SWAP_SECONDS_MAX, _SWAP_POLL_SECONDS = 2.0, 0.05


def mixture(name: str, lineages: Iterable[Lineage]) -> StepwireError | None:
    """The error for shards that are not of one table, if they are not."""
    found, drop = set(lineages), f"remove it with client.drop({name!r})"
    if len({each.load for each in found}) > 1:
        return _half_loaded(name)
    if len({each.model for each in found}) > 1:
        return error(
            Code.STATE_LOST,
            f"the shards of table {name!r} belong to different models; check that the URLs, and "
            "what followers follow, are one job's. If so, restart any follower that has stopped, "
            f"load a checkpoint of the table, or {drop}",
        )
    if len(found) > 1:
        return error(
            Code.HALF_ALTERED,
            f"an alter of table {name!r} has reached only some shards; client.table({name!r}) "
            "finishes it, on a client that may write",
        )
    return None


def _half_loaded(name: str) -> StepwireError:
    return error(
        Code.HALF_LOADED,
        f"a load or restore replaced table {name!r} on some shards and not on the others; load it "
        f"again, or remove it with client.drop({name!r})",
    )


def title(tables: Sequence["RemoteTable"]) -> str:
    """What messages call the tables of a session."""
    first = tables[0].name
    return f"tables {first!r} and {len(tables) - 1} more" if tables[1:] else f"table {first!r}"


@dataclass(eq=False)
class RemoteTable:
    """A handle outlives loads and alters, so its settings and lineage may be out of date."""

    cluster: Cluster
    name: str
    settings: TableSettings
    ids: list[int]
    lineage: Lineage
    stored_rate: float
    """The table's own learning rate. `settings` have the one that the handle was asked for."""

    @classmethod
    def find(
        cls,
        cluster: Cluster,
        name: str,
        settings: TableSettings | None,
        deadline: Deadline,
        awaits_swap: bool = True,
    ) -> Self:
        """Attaches to the table. With `settings`, first creates it where it is missing."""
        swapped_by = min(time.monotonic() + _SWAP_SECONDS_MAX * awaits_swap, deadline.at)
        found = look_up(cluster, name, settings, deadline, awaits_swap)
        while fault := mixture(name, (reply.lineage for reply in found)):
            if time.monotonic() > swapped_by:
                raise fault
            time.sleep(_SWAP_POLL_SECONDS)
            found = look_up(cluster, name, settings, deadline.with_overtime(), awaits_swap)
        stored, ids = cluster.settings(0, found[0].settings), [reply.table for reply in found]
        return cls(cluster, name, settings or stored, ids, found[0].lineage, stored.optimizer.lr)

    def update(self, found: Self) -> None:
        """Takes on what the table is now. The handle's rate stays unless the optimizer is new."""
        if found.ids != self.ids:
            raise error(
                Code.STATE_LOST,
                f"table {self.name!r} has been dropped and created again; ask for the new one with "
                "client.table()",
            )
        own = replace(found.settings.optimizer, lr=self.settings.optimizer.lr)
        has_new_rate = found.lineage.alters and found.stored_rate != self.stored_rate
        keeps_rate = own == self.settings.optimizer and not has_new_rate
        self.settings = replace(found.settings, optimizer=own) if keeps_rate else found.settings
        self.lineage, self.stored_rate = found.lineage, found.stored_rate

    def status(self, deadline: Deadline | None = None, report: bool = False) -> list[Status]:
        call = self.cluster.call(Op.STATUS, StatusRequest(report=report), self.ids)
        self.cluster.finish(call, f"about {self.name!r}", deadline)
        return self.cluster.replies(call, Status)

    def reports(self, deadline: Deadline) -> list[Report]:
        found = [status.report for status in self.status(deadline, report=True)]
        if None in found:
            raise self.cluster.bad_reply(found.index(None), "a status lacks its report")
        return [each for each in found if each]


def look_up(
    cluster: Cluster,
    name: str,
    settings: TableSettings | None,
    deadline: Deadline,
    awaits_swap: bool = True,
) -> list[TableReply]:
    ask = partial(_ask, cluster, name, deadline)
    # No shard creates anything until all have had the chance to object to this client's URLs.
    first, *others = everyone = range(len(cluster.urls))
    found = ask(everyone)
    # Another client may be creating, dropping or loading the table between the answers.
    settled_by = min(time.monotonic() + _SWAP_SECONDS_MAX * awaits_swap, deadline.at)
    while fault := _missing_part(name, found):
        earlier, found = found, _ask(cluster, name, deadline.with_overtime(), everyone)
        if found == earlier and (fault.code != "half_loaded" or time.monotonic() > settled_by):
            raise fault
        if found == earlier:
            time.sleep(_SWAP_POLL_SECONDS)
    if settings and any(
        not each or cluster.settings(shard, each.settings).differences(settings)
        for shard, each in enumerate(found)
    ):
        if None not in found and mixture(name, (each.lineage for each in found if each)):
            return [each for each in found if each]  # These shards' settings say nothing yet.
        # The first shard decides between clients that race.
        [decided] = ask([first], settings)
        if decided is None:
            raise cluster.bad_reply(first, "it has not created the table")
        agreed = cluster.settings(first, decided.settings)
        found = [decided, *ask(others, agreed, decided.lineage.model)]
    if None in found:
        where = f" on {cluster.name(found.index(None))}" if any(found) else ""
        raise error(
            Code.UNKNOWN_TABLE,
            f"there is no table {name!r}{where}; check its name against `stepwire stats`, or give "
            "its dim to create it",
        )
    return [each for each in found if each]


def _missing_part(name: str, found: list[TableReply | None]) -> StepwireError | None:
    """The error for a table that some shards lack, unless its creation can still be finished."""
    present = [each for each in found if each]
    if not present or len(present) == len(found):
        return None
    if any(each.lineage.load for each in present):
        return _half_loaded(name)
    if found[0] is None:
        return error(
            Code.HALF_DROPPED,
            f"table {name!r} has been dropped from some shards and not from the others, or shard "
            "0 has lost it; drop it again, or load a checkpoint of it",
        )
    if all(each.is_untouched for each in present):
        return None
    return error(
        Code.STATE_LOST,
        f"shard {found.index(None)} has lost table {name!r}; load a checkpoint of it, or remove it "
        f"with client.drop({name!r})",
    )


def _ask(
    cluster: Cluster,
    name: str,
    deadline: Deadline,
    shards: Sequence[int],
    settings: TableSettings | None = None,
    model: int = 0,
) -> list[TableReply | None]:
    """Asks these shards at once. Each has its own call, as one `unknown_table` could hide worse."""
    count, group = len(cluster.urls), cluster.group
    fields = None if settings is None else settings.to_json()
    calls = [
        cluster.call_one(shard, Op.TABLE, TableRequest(name, shard, count, group, fields, model))
        for shard in shards
    ]
    found: list[TableReply | None] = []
    try:
        for call in calls:
            cluster.driver.start(call)
        for shard, call in zip(shards, calls, strict=True):
            try:
                cluster.finish(call, f"a request for {name!r}", deadline)
                found.append(cluster.reply(call, shard, TableReply))
            except StepwireError as refusal:
                if refusal.code != "unknown_table":
                    raise
                found.append(None)
    finally:
        for call in calls:
            cluster.driver.cancel(call)
    return found
