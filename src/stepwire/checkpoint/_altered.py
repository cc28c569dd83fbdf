"""A table's entries under other settings, for alters and for restores into a changed model."""

import numpy as np
from numpy.typing import ArrayLike

from stepwire.checkpoint._columns import part_with
from stepwire.checkpoint._description import TableDescription
from stepwire.checkpoint._part import Layout, Part
from stepwire.store._settings import TableSettings


def altered_part(part: Part, earlier: TableSettings, table: TableDescription) -> Part:
    settings, layout = table.settings, Layout.of(table.settings)
    columns: dict[str, ArrayLike] = {"keys": part.keys, "values": part.values, "slots": part.slots}
    if type(settings.optimizer) is not type(earlier.optimizer):
        columns["slots"] = fresh = np.zeros(layout.slot_floats, np.float32)
        fresh[: layout.dim] = getattr(settings.optimizer, "initial_accumulator", 0)
    # A key that has been seen often enough for the new rule gets its row in its next step.
    if counted := getattr(settings.admission, "n", 1) - 1:
        columns |= {"counter_keys": part.counter_keys, "counts": np.minimum(part.counts, counted)}
    if layout.evicts:
        keeps_ages, now = settings.evict_after == earlier.evict_after, table.clock - table.skipped
        columns["touched"] = part.touched if keeps_ages else now
        columns["counter_touched"] = part.counter_touched if keeps_ages and counted else now
    return part_with(layout, **columns)
