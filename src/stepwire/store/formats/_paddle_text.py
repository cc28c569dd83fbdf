"""Paddle's text: a line for each row, with its id, its dim and its values."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stepwire.store.formats._output import replacing
from stepwire.store.formats._rows import BadFile, Batch, Incoming, Outgoing, Values
from stepwire.wire._codec import DIM_MAX

_LINE_CHARACTERS_MAX = 64 * DIM_MAX
# Python's strings and floats take many times the room of the arrays, so batches are small.
_BATCH_CHARACTERS = 1 << 20
_BATCH_FLOATS = 1 << 16
_START = re.compile(r"\s*([-+]?[0-9]{1,30})\s+([0-9]{1,30})\s+(?=\S)")
_SHAPE = "a line is an id, the dim and the values, with tabs or spaces between them"


def write(path: Path, rows: Outgoing) -> None:
    line = f"%d\t{rows.dim}\t{' '.join(['%.9g'] * rows.dim)}\n".encode()
    at_once = max(_BATCH_FLOATS // rows.dim, 1)
    with replacing(path) as (file,):
        for keys, values in rows.batches:
            for start in range(0, len(keys), at_once):
                part = slice(start, start + at_once)
                pairs = zip(keys[part].tolist(), values[part].tolist(), strict=True)
                file.write(b"".join([line % (key, *row) for key, row in pairs]))


def read(path: Path) -> Incoming:
    """A file with no rows has dim 0."""
    first, _, dim, _ = next(_lines(path), (0, 0, 0, ""))
    if first and not 1 <= dim <= DIM_MAX:
        raise BadFile(f"line {first:,}: the dim is {dim}, but a table's is from 1 to {DIM_MAX:,}")

    def batches() -> Iterator[Batch]:
        numbers: list[int] = []
        keys: list[int] = []
        texts: list[str] = []
        characters = 0

        def flush() -> Batch:
            batch = Batch(
                np.array(keys, np.uint64), _values(numbers, texts, dim), np.array(numbers)
            )
            del numbers[:], keys[:], texts[:]
            return batch

        for number, key, its_dim, text in _lines(path):
            if its_dim != dim:
                raise BadFile(
                    f"line {number:,}: the dim is {its_dim}, but line {first:,} has {dim}"
                )
            numbers.append(number)
            keys.append(key)
            texts.append(text)
            if (characters := characters + len(text) + 16) > _BATCH_CHARACTERS:
                characters = 0
                yield flush()
        if keys:
            yield flush()

    return Incoming(dim, None, batches, "line")


def _lines(path: Path) -> Iterator[tuple[int, int, int, str]]:
    """Each row's line number, key and dim, and the text of its values."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LINE_CHARACTERS_MAX), ""), 1):
            if "\ufffd" in line or "\0" in line:
                raise BadFile(f"line {number:,} is not UTF-8 text; unpack it, or save it as UTF-8")
            if len(line) == _LINE_CHARACTERS_MAX:
                raise BadFile(f"line {number:,} has {len(line):,} characters or more; {_SHAPE}")
            line = line.replace('"', " ")  # Spreadsheets may quote each field.
            if start := _START.match(line):
                if not -(2**63) <= (key := int(start[1])) < 2**64:
                    raise BadFile(f"line {number:,}: the id {key} does not fit in 64 bits")
                yield number, key % 2**64, int(start[2]), line[start.end() :]
            elif line.strip():
                raise BadFile(f"line {number:,}: {_fault_in_start(line)}; {_SHAPE}")


def _quote(word: str) -> str:
    return repr(word if len(word) <= 40 else f"{word[:40]}...")


def _fault_in_start(line: str) -> str:
    key, *rest = line.split(maxsplit=2)
    if re.fullmatch("[-+]?[0-9]+[.eE][-+eE0-9]*", key):
        return f"the id {_quote(key)} is written as a float, which may have lost digits"
    if not re.fullmatch("[-+]?[0-9]{1,30}", key):
        return f"the id {_quote(key)} is not a whole number of 64 bits"
    if rest and not re.fullmatch("[0-9]{1,30}", rest[0]):
        return f"the dim {_quote(rest[0])} is not a count of values"
    return f"it ends after the {'dim' if rest else 'id'}"


def _parse(texts: list[str]) -> Values | None:
    try:
        return np.loadtxt(texts, np.float32, comments=None, ndmin=2)
    except ValueError:
        return None


def _values(numbers: list[int], texts: list[str], dim: int) -> Values:
    if (values := _parse(texts)) is not None and values.shape == (len(texts), dim):
        return values
    for number, text in zip(numbers, texts, strict=True):
        words = text.split()
        if _parse([text]) is None:
            word = next((word for word in words if _parse([word]) is None), text)
            hint = "; put spaces between values, and a point before decimals" * ("," in word)
            raise BadFile(f"line {number:,}: the value {_quote(word)} is not a number{hint}")
        if len(words) != dim:
            raise BadFile(
                f"line {number:,}: the dim is {dim}, but the line has {len(words):,} after it"
            )
    raise AssertionError("the lines parse one by one, but not together")
