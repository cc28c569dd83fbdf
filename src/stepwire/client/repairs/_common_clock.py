"""The rule for the step that all shards of a table share. Repairs and saves both go back to it."""

from collections.abc import Sequence

from stepwire.checkpoint._description import LiveTable
from stepwire.wire._messages import Report


def common_clock(shards: Sequence[Report | LiveTable]) -> int:
    """Asynchronous steps and levelling are never undone, so the others follow such a shard."""
    uneven = [shard.clock for shard in shards if shard.uneven]
    return max([min(shard.clock for shard in shards), *uneven])
