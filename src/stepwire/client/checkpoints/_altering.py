"""`Table.alter`. Once any shard has swapped, whoever finds the table has the others follow."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from stepwire.checkpoint._transfer_messages import Alter, in_session
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.client.repairs._common_clock import common_clock
from stepwire.client.repairs._repair import Repair
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._remote_table import RemoteTable, look_up
from stepwire.store._settings import TableSettings
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Lineage, Report


def find_table(
    cluster: Cluster,
    name: str,
    settings: TableSettings | None,
    deadline: Deadline,
    awaits_swap: bool = True,
) -> RemoteTable:
    """As `RemoteTable.find`, but finishes an alter that was cut short."""
    while True:
        try:
            return RemoteTable.find(cluster, name, settings, deadline, awaits_swap)
        except StepwireError as fault:
            if fault.code != "half_altered" or deadline.has_passed:
                raise
            try:
                Transfer(cluster, "an alter").retry(partial(_finish, name))
                deadline = cluster.deadline()
            except StepwireError as failure:
                if failure.code == "read_only":
                    raise fault from None
                if failure.code != "table_in_use":  # Otherwise another client is finishing it.
                    failure.message += f". That keeps an alter of table {name!r} from finishing"
                    raise


def refresh(table: RemoteTable, deadline: Deadline) -> None:
    """Brings a handle up to date, after a load or an alter."""
    table.update(find_table(table.cluster, table.name, None, deadline))


def alter(table: RemoteTable, changes: dict[str, Any]) -> None:
    def attempt(transfer: Transfer) -> None:
        now = find_table(table.cluster, table.name, None, deadline := table.cluster.deadline())
        table.update(now)
        settings, lineage = replace(now.settings, **changes), now.lineage
        if settings != now.settings:
            lineage = replace(lineage, alters=lineage.alters + 1)
            _alter(transfer, table, _at_rest(table, deadline), settings, lineage, False)
        table.update(dataclasses.replace(now, settings=settings, lineage=lineage))
        if "optimizer" in changes:
            table.settings, table.stored_rate = settings, settings.optimizer.lr

    replace(table.settings, **changes)  # A bad setting is refused before any request.
    transfer = Transfer(table.cluster, "an alter")
    try:
        transfer.retry(attempt)
    except StepwireError as failure:
        if transfer.has_concluded:
            failure.message += ". The alter may have taken effect; call it again to be sure"
        raise


def _at_rest(table: RemoteTable, deadline: Deadline) -> list[Report]:
    """A step that only some shards have cannot be undone after an alter, so it is undone first."""
    shards = table.reports(deadline)
    if any(shard.in_session for shard in shards):
        raise in_session(table.name, "alter")
    if len(shards) > 1:
        if fault := Repair([table]).before_steps(deadline, levels=False).fault:
            raise fault
        shards = table.reports(deadline)
    if any(shard.undone and shard.clock > common_clock(shards) for shard in shards):
        raise error(Code.INTERRUPTED, "the table was trained as the alter began; try again")
    return shards


def _finish(name: str, transfer: Transfer) -> None:
    cluster, deadline = transfer.cluster, transfer.cluster.deadline()
    found = look_up(cluster, name, None, deadline)
    shard, newest = max(enumerate(found), key=lambda each: each[1].lineage.alters)
    settings, ids = cluster.settings(shard, newest.settings), [each.table for each in found]
    table = RemoteTable(cluster, name, settings, ids, newest.lineage, settings.optimizer.lr)
    if any(each.lineage != newest.lineage for each in found):
        _alter(transfer, table, table.reports(deadline), settings, newest.lineage, True)


def _alter(
    transfer: Transfer,
    table: RemoteTable,
    shards: Sequence[Report],
    settings: TableSettings,
    lineage: Lineage,
    is_decided: bool,
) -> None:
    with transfer:
        each = [
            Alter(*place, lineage, shard.clock, settings, is_decided)
            for place, shard in zip(transfer.places(), shards, strict=True)
        ]
        rows = sum(status.rows or 0 for status in table.status())
        transfer.begin(Op.ALTER, each, table.ids)
        transfer.await_shares(f"altering {table.name!r}", rows)
        transfer.conclude(Op.SWAP)
