"""One table across the shards: finding or creating it, and asking about it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._deadline import Deadline
from stepwire.store._settings import TableSettings
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Drop, Status, StatusRequest, TableReply, TableRequest

# The shards of a load that is going well swap within moments of each other.
_SWAP_SECONDS_MAX, _SWAP_POLL_SECONDS = 2.0, 0.05


def half_loaded(name: str) -> StepwireError:
    return error(
        Code.HALF_LOADED,
        f"a load or restore replaced table {name!r} on some shards and not on the others; load it "
        "again",
    )


def title(tables: Sequence["RemoteTable"]) -> str:
    """What messages call the tables of a session."""
    first = tables[0].name
    return f"tables {first!r} and {len(tables) - 1} more" if tables[1:] else f"table {first!r}"


@dataclass(frozen=True)
class RemoteTable:
    cluster: Cluster
    name: str
    settings: TableSettings
    ids: list[int]

    @classmethod
    def find(
        cls, cluster: Cluster, name: str, settings: TableSettings | None, deadline: Deadline
    ) -> Self:
        """Attaches to the table. With `settings`, first creates it where it is missing."""
        swapped_by = min(time.monotonic() + _SWAP_SECONDS_MAX, deadline.at)
        found = _look_up(cluster, name, settings, deadline)
        while len({reply.load for reply in found}) > 1:
            if time.monotonic() > swapped_by:
                raise half_loaded(name)
            time.sleep(_SWAP_POLL_SECONDS)
            found = _look_up(cluster, name, settings, deadline.with_overtime())
        settings = settings or cluster.settings(0, found[0].settings)
        return cls(cluster, name, settings, [reply.table for reply in found])

    def status(self, deadline: Deadline | None = None) -> list[Status]:
        call = self.cluster.call(Op.STATUS, StatusRequest(), self.ids)
        self.cluster.finish(call, f"about {self.name!r}", deadline)
        return self.cluster.replies(call, Status)


def drop(cluster: Cluster, name: str) -> bool:
    """Returns False if no shard has the table."""
    deadline = cluster.deadline()
    found = _ask(cluster, name, deadline, range(len(cluster.urls)))
    first, *others = found
    # Shard 0 goes first, as in a creation, so that a drop that is cut short can be told from one.
    for replies, check in ((found, True), ([first], False), ([None, *others], False)):
        drops = [Drop(reply.table, check) if reply else None for reply in replies]
        drops += [None] * (len(found) - len(drops))
        if any(drops):
            cluster.finish(cluster.call(Op.DROP, drops), f"a request to drop {name!r}", deadline)
    return any(found)


def _look_up(
    cluster: Cluster, name: str, settings: TableSettings | None, deadline: Deadline
) -> list[TableReply]:
    ask = partial(_ask, cluster, name, deadline)
    # No shard creates anything until all have had the chance to object to this client's URLs.
    first, *others = everyone = range(len(cluster.urls))
    found = ask(everyone)
    # Shard 0 is asked again, since another client may have created the table between the answers.
    suspect = found[first] is None and any(each and not each.load for each in found)
    if suspect and ask([first]) == [None]:
        raise error(
            Code.HALF_DROPPED,
            f"table {name!r} has been dropped from some shards and not from the others; drop it "
            "again",
        )
    if settings and any(
        not each or cluster.settings(shard, each.settings).differences(settings)
        for shard, each in enumerate(found)
    ):
        # The first shard decides between clients that race.
        found = ask([first], settings) + ask(others, settings)
    if None in found:
        where = f" on {cluster.name(found.index(None))}" if any(found) else ""
        raise error(
            Code.UNKNOWN_TABLE,
            f"there is no table {name!r}{where}; check its name against `stepwire stats`, or give "
            "its dim to create it",
        )
    return [each for each in found if each]


def _ask(
    cluster: Cluster,
    name: str,
    deadline: Deadline,
    shards: Sequence[int],
    settings: TableSettings | None = None,
) -> list[TableReply | None]:
    """Asks these shards at once. Each has its own call, as one `unknown_table` could hide worse."""
    count, group = len(cluster.urls), cluster.group
    fields = None if settings is None else settings.to_json()
    calls = [
        cluster.call_one(shard, Op.TABLE, TableRequest(name, shard, count, group, fields))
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
