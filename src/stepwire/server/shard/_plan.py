"""What one change will do. A planner checks the change against the catalog, and changes nothing.

A planner raises StepwireError for what a client can get wrong, and ValueError or LookupError for
what only a damaged journal can have.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stepwire.server.shard._served_table import ServedTable

Write = Callable[[], Sequence[ServedTable] | None]
"""Makes the change, and returns any tables whose ids, sessions or repair states it has changed."""


class Plan(NamedTuple):
    reserve: Callable[[], Write]
    """Takes the memory that the change needs, or refuses the change."""
    rewritten: Sequence[ServedTable] = ()
    """The tables whose rows will change, so that their pulls must be finished first."""


def just(write: Write, rewritten: Sequence[ServedTable] = ()) -> Plan:
    """The plan of a change that has nothing to reserve."""
    return Plan(lambda: write, rewritten)
