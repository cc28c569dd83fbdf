"""Reads a whole file once, so that nothing is imported from one that is wrong further on."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from stepwire.formats._repeats import find_repeat
from stepwire.formats._rows import BadFile, Incoming, Keys, spell


def check(rows: Incoming, advance: Callable[[int], object]) -> int:
    """Returns how many rows there are. `advance` is told of each batch."""
    count = 0

    def finite_keys() -> Iterator[Keys]:
        nonlocal count
        for keys, values, places in rows.batches():
            if not (finite := np.isfinite(values)).all():
                row, column = divmod(int(finite.argmin()), rows.dim)
                fault = "NaN" if np.isnan(values[row, column]) else "infinite as a float32"
                whose = "" if rows.has_words else f" of id {spell(int(keys[row]))}"
                raise BadFile(
                    f"{rows.place} {rows.spell_place(places[row])}: value {column + 1}{whose} is "
                    f"{fault}; mend or remove that row"
                )
            count += len(keys)
            advance(len(keys))
            yield keys

    if (key := find_repeat(finite_keys())) is not None:
        found = (at for keys, _, places in rows.batches() for at in places[keys == np.uint64(key)])
        where = " and ".join(map(rows.spell_place, islice(found, 2)))
        what = "the same word" if rows.has_words else f"id {spell(key)}"
        raise BadFile(f"{rows.place}s {where} both have {what}; keep one of them")
    if rows.count not in (None, count):
        raise BadFile(
            f"it should have {rows.count:,} rows, but has {count:,}; copy it again, or if you have "
            "edited it, correct that count"
        )
    return count
