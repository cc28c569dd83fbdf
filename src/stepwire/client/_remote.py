"""One table across the shards: finding or creating it, and asking about it."""

import time
from dataclasses import dataclass
from typing import Self

from stepwire.client._cluster import Cluster
from stepwire.client._route import Route
from stepwire.store._settings import TableSettings
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Status, StatusRequest, TableReply, TableRequest, decode

# The shards of a load that is going well swap within moments of each other.
_SWAP_SECONDS_MAX, _SWAP_POLL_SECONDS = 2.0, 0.05


def half_loaded(name: str) -> StepwireError:
    return error(
        Code.HALF_LOADED,
        f"a load or restore replaced table {name!r} on some shards and not on the others; load it "
        "again",
    )


@dataclass(frozen=True)
class RemoteTable:
    cluster: Cluster
    name: str
    settings: TableSettings
    ids: list[int]

    @classmethod
    def find(cls, cluster: Cluster, name: str, settings: TableSettings | None) -> Self:
        """Attaches to the table. With `settings`, first creates it where it is missing."""
        deadline = time.monotonic() + min(cluster.timeout, _SWAP_SECONDS_MAX)
        found = cls._ask(cluster, name, settings)
        while len({reply.load for reply in found}) > 1:
            if time.monotonic() > deadline:
                raise half_loaded(name)
            time.sleep(_SWAP_POLL_SECONDS)
            found = cls._ask(cluster, name, settings)
        settings = settings or TableSettings.from_json(found[0].settings)
        return cls(cluster, name, settings, [reply.table for reply in found])

    @staticmethod
    def _ask(cluster: Cluster, name: str, settings: TableSettings | None) -> list[TableReply]:
        shards = len(cluster.urls)

        def ask(shard: int, fields: dict[str, object] | None) -> TableReply:
            requests: list[TableRequest | None] = [None] * shards
            requests[shard] = TableRequest(name, shard, shards, cluster.group, fields)
            call = cluster.finish(cluster.call(Op.TABLE, requests), f"a request for {name!r}")
            return decode(call.reply(shard), TableReply)

        # No shard creates anything until all have had the chance to object to this client's URLs.
        found, missing = [], None
        for shard in range(shards):
            try:
                found.append(ask(shard, None))
            except StepwireError as refusal:
                if refusal.code != "unknown_table":
                    raise
                missing = refusal
        if settings is not None:
            # In order, so that the first shard decides between clients that race.
            found = [ask(shard, settings.to_json()) for shard in range(shards)]
        elif missing is not None:
            raise missing
        return found

    def route(self) -> Route:
        by_hash = self.settings.partition == "hash"
        return Route(self.settings.dim, by_hash, self.ids, self.cluster.welcomes)

    def status(self) -> list[Status]:
        call = self.cluster.call(Op.STATUS, StatusRequest(), self.ids)
        return self.cluster.replies(self.cluster.finish(call, f"about {self.name!r}"), Status)
