"""The text of Paddle Fluid's LargeScaleKV: a line for each row, with its id, dim and values."""

import re
from collections.abc import Iterator
from pathlib import Path

from stepwire.formats import _sidecar, _text
from stepwire.formats._rows import BadFile, Choice, Incoming, Outgoing, check_dim

_BATCH_FLOATS = 1 << 16
_SHAPE = "a line is an id, the dim and the values, with tabs or spaces between them"


def write(path: Path, rows: Outgoing) -> None:
    line = f"%d\t{rows.dim}\t{' '.join(['%.9g'] * rows.dim)}\n".encode()
    at_once = max(_BATCH_FLOATS // rows.dim, 1)
    with _sidecar.replacing_both(path, rows) as file:
        for keys, values in rows.batches:
            for start in range(0, len(keys), at_once):
                part = slice(start, start + at_once)
                pairs = zip(keys[part].tolist(), values[part].tolist(), strict=True)
                file.write(b"".join([line % (key, *row) for key, row in pairs]))


def read(path: Path, _: Choice) -> Incoming:
    """A file with no rows has dim 0, unless its sidecar says."""
    first, dim = next(((number, dim) for number, _, dim, _ in _lines(path)), (0, 0))
    if first:
        check_dim(dim, f"line {first:,}: the dim is")

    def rows() -> Iterator[_text.Row]:
        for number, key, its_dim, text in _lines(path):
            if its_dim != dim:
                raise BadFile(
                    f"line {number:,}: the dim is {its_dim}, but line {first:,} has {dim}"
                )
            yield number, key, text

    return _sidecar.completed(path, _text.incoming(path, dim, None, rows))


def fields_of(line: str, splits: int = -1) -> list[str]:
    return line.replace('"', " ").split(maxsplit=splits)  # Spreadsheets may quote each field.


def _lines(path: Path) -> Iterator[tuple[int, int, int, str]]:
    """Each row's line number, key and dim, and the text of its values."""
    for number, line in _text.lines(path):
        if not (fields := fields_of(line, 2)):
            continue
        key = _text.key_of_id(fields[0], number, _SHAPE)
        if len(fields) > 1 and not re.fullmatch("[0-9]{1,30}", fields[1]):
            fault = f"the dim {_text.quote(fields[1])} is not a count of values"
            raise BadFile(f"line {number:,}: {fault}; {_SHAPE}")
        if len(fields) < 3:
            last = "dim" if len(fields) == 2 else "id"
            raise BadFile(f"line {number:,}: it ends after the {last}; {_SHAPE}")
        yield number, key, int(fields[1]), fields[2]
