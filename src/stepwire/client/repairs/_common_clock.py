"""The step that all shards of a table share. Repairs, saves and versions all go back to it."""

import time
from collections.abc import Iterable, Sequence

from stepwire.checkpoint._description import LiveTable, version_of
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._remote_table import RemoteTable, mixture
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Hashes, Report

_POLL_SECONDS = 0.001


def common_clock(shards: Sequence[Report | LiveTable]) -> int:
    """Asynchronous steps and levelling are never undone, so the others follow such a shard."""
    uneven = [shard.clock for shard in shards if shard.uneven]
    return max([min(shard.clock for shard in shards), *uneven])


def common_hashes(shards: Sequence[Report]) -> list[Hashes]:
    """Each shard's hashes, without a step that others lack."""
    keep = common_clock(shards)
    return [each.undone if each.undone and each.clock > keep else each.hashes for each in shards]


def have_same_batches(shards: Iterable[Hashes | LiveTable]) -> bool:
    return len({shard.stamp for shard in shards} - {0}) <= 1


def lost_steps(name: str, how: str) -> StepwireError:
    return error(
        Code.STATE_LOST,
        f"the shards of table {name!r} {how}, as when a machine stops under --no-fsync, or its "
        "data directory is put back from a copy. Nothing has been undone; "
        f"load a checkpoint, or remove it with client.drop({name!r})",
    )


def apart(name: str, clocks: list[int]) -> StepwireError:
    return error(
        Code.STEP_MISMATCH,
        f"the shards of table {name!r} have committed {clocks} steps"
        f"{'' if len(set(clocks)) > 1 else ', of different batches'}, so they make no whole state, "
        "and nothing was read or saved. Followers are apart while training runs, so ask their "
        "leaders. Otherwise try again from a rank, between two of its commits, and if no session "
        "opens either, load a checkpoint of the table, or drop it",
    )


def version(table: RemoteTable, deadline: Deadline) -> str:
    """The shards answer at different moments, so a mismatch counts only if it holds still."""
    earlier = None
    while (shards := table.reports(deadline)) != earlier:
        lineages, hashes = [shard.lineage for shard in shards], common_hashes(shards)
        if not mixture(table.name, lineages) and have_same_batches(hashes):
            return version_of(lineages[0].model, (each.history for each in hashes))
        earlier = shards
        time.sleep(_POLL_SECONDS)
    raise mixture(table.name, lineages) or apart(table.name, [shard.clock for shard in shards])
