"""A bar for reading or writing a file's rows, shown only on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress(what: str, rows: int | None) -> Iterator[Callable[[int], object]]:
    """Gives the function to call with each number of further rows."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda more: None
        return
    from tqdm import tqdm  # A late import keeps tqdm out of stepwire's start-up time.

    with tqdm(desc=what, total=rows, unit=" rows", unit_scale=True, delay=_QUIET_SECONDS) as bar:
        yield bar.update
