"""Drops a table from every shard, also one that can no longer be used."""

from stepwire.client.rpc._cluster import Cluster
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error
from stepwire.wire._messages import Drop, Holding, TableRequest


def drop(cluster: Cluster, name: str) -> bool:
    """Returns False if no shard has the table."""
    deadline, what = cluster.deadline(), f"a request to drop {name!r}"
    asked = cluster.finish(cluster.call(Op.FIND_TO_DROP, TableRequest(name)), what, deadline)
    _check_is_ours(cluster, name, shards := cluster.replies(asked, Holding))
    first, *others = found = [shard.table for shard in shards]
    kinds = {(shard.table and shard.table.lineage, shard.group) for shard in shards}
    is_broken = len(kinds) > 1 or shards[0].group != cluster.group
    # Shard 0 goes first, as in a creation, so that a drop that is cut short can be told from one.
    for replies, check in ((found, True), ([first], False), ([None, *others], False)):
        drops = [Drop(reply.table, check, is_broken) if reply else None for reply in replies]
        drops += [None] * (len(found) - len(drops))
        if any(drops):
            cluster.finish(cluster.call(Op.DROP, drops), what, deadline)
    return any(found)


def _check_is_ours(cluster: Cluster, name: str, shards: list[Holding]) -> None:
    """Raises if a drop could cripple a table that is whole on other servers than these."""
    # A server that has replaced a lost one is empty, or has only what these servers have made.
    other_groups = {shard.group for shard in shards} - {cluster.group, None}
    for number, shard in enumerate(shards):
        if shard.table is None or shard.table.is_untouched:
            continue
        if shard.shards != len(shards):
            raise error(
                Code.SHARD_MISMATCH,
                f"{cluster.name(number)} has table {name!r} as one of {shard.shards} shards, so "
                "nothing was dropped; give a URL for each, and an empty server's for a lost one",
            )
        if shard.group in other_groups and len(other_groups) > 1:
            raise error(
                Code.SHARD_MISMATCH,
                "these servers have shards of different jobs' tables, so nothing was dropped; give "
                "one job's URLs, or load a checkpoint of the table first",
            )
