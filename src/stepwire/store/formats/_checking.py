"""Reads a whole file once, so that nothing is imported from one that is wrong further on."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from stepwire.store.formats._repeats import find_repeat
from stepwire.store.formats._rows import BadFile, Incoming, Keys, spell


def check(rows: Incoming, advance: Callable[[int], object]) -> int:
    """Returns how many rows there are. `advance` is told of each batch."""
    count = 0

    def finite_keys() -> Iterator[Keys]:
        nonlocal count
        for keys, values, places in rows.batches():
            if not (finite := np.isfinite(values)).all():
                row, column = divmod(int(finite.argmin()), rows.dim)
                fault = "NaN" if np.isnan(values[row, column]) else "infinite as a float32"
                raise BadFile(
                    f"{rows.place} {places[row]:,}: value {column + 1} of id "
                    f"{spell(int(keys[row]))} is {fault}; mend or remove that row"
                )
            count += len(keys)
            advance(len(keys))
            yield keys

    if (key := find_repeat(finite_keys())) is not None:
        found = (at for keys, _, places in rows.batches() for at in places[keys == np.uint64(key)])
        where = " and ".join(f"{place:,}" for place in islice(found, 2))
        raise BadFile(f"{rows.place}s {where} both have id {spell(key)}; keep one of them")
    return count
