"""What the text formats share: lines, ids, and rows of numbers."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from stepwire.formats._rows import BadFile, Incoming, RowBlock, Values
from stepwire.wire._codec import DIM_MAX

LINE_CHARACTERS_MAX = 64 * DIM_MAX
# Python's strings and floats take many times the room of the arrays, so batches are small.
_BATCH_CHARACTERS = 1 << 20
_QUOTED_CHARACTERS_MAX = 40
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
WHOLE_NUMBER = re.compile("[-+]?[0-9]{1,30}")

# A line's number, its key, and the text of its values.
Row = tuple[int, int, str]


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, with their numbers."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(LINE_CHARACTERS_MAX), ""), 1):
            if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                raise BadFile(f"line {number:,} is not UTF-8 text; save the file as UTF-8")
            if len(line) == LINE_CHARACTERS_MAX:
                raise BadFile(
                    f"line {number:,} has {len(line):,} characters or more; put each row on a "
                    "line of its own"
                )
            if not line.isspace():
                yield number, line


def quote(word: str) -> str:
    is_short = len(word) <= _QUOTED_CHARACTERS_MAX
    return repr(word if is_short else f"{word[:_QUOTED_CHARACTERS_MAX]}...")


def key_of_id(text: str, where: int, advice: str, place: str = "line") -> int:
    if not WHOLE_NUMBER.fullmatch(text):
        is_float = re.fullmatch("[-+]?[0-9]+[.eE][-+eE0-9]*", text)
        fault = (
            "written as a float, which may have lost digits" if is_float else "not a whole number"
        )
        raise BadFile(f"{place} {where:,}: the id {quote(text)} is {fault}; {advice}")
    if not -(2**63) <= (key := int(text)) < 2**64:
        raise BadFile(f"{place} {where:,}: the id {key} does not fit in 64 bits; {advice}")
    return key % 2**64


def incoming(
    path: Path, dim: int, count: int | None, rows: Callable[[], Iterable[Row]]
) -> Incoming:
    warning = _doubt_about_the_end(path)
    return Incoming(dim, count, lambda: _batches_of(rows(), dim), "line", warning=warning)


def _batches_of(rows: Iterable[Row], dim: int) -> Iterator[RowBlock]:
    waiting: list[Row] = []
    characters = 0
    for row in rows:
        waiting.append(row)
        if (characters := characters + len(row[2]) + 16) > _BATCH_CHARACTERS:
            yield _batch(waiting, dim)
            waiting, characters = [], 0
    if waiting:
        yield _batch(waiting, dim)


def parse(texts: Iterable[str]) -> Values | None:
    """Returns None unless the texts hold only numbers, and all hold as many."""
    try:
        return np.loadtxt(texts, np.float32, comments=None, ndmin=2)
    except ValueError:
        return None


def _doubt_about_the_end(path: Path) -> str:
    """Writers end each line, and people who type a file often do not end the last."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _QUOTED_CHARACTERS_MAX, 0))
        if not (value := re.search(rb"[-+.0-9eE]+\Z", file.read())):
            return ""
    return (
        f"its last line has no line end, so the file may be cut inside its last value, "
        f"{value[0].decode()}; if it is, copy it again, and if not, add a line end"
    )


def _batch(rows: list[Row], dim: int) -> RowBlock:
    numbers, keys, texts = zip(*rows, strict=True)
    if (values := parse(texts)) is not None and values.shape == (len(texts), dim):
        return RowBlock(np.array(keys, np.uint64), values, np.array(numbers))
    for number, _, text in rows:
        words = text.split()
        if parse([text]) is None:
            word = next((word for word in words if parse([word]) is None), text)
            hint = "; put spaces between values, and a point before decimals" if "," in word else ""
            raise BadFile(f"line {number:,}: the value {quote(word)} is not a number{hint}")
        if len(words) != dim:
            raise BadFile(
                f"line {number:,}: the dim is {dim}, but the line has {len(words):,} values"
            )
    raise AssertionError("the lines parse one by one, but not together")
