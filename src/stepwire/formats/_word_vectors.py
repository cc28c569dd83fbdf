"""word2vec's text and binary files, and GloVe's. gensim would hold a whole file in memory."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

import stepwire as sw
from stepwire.formats import _text
from stepwire.formats._rows import BATCH_BYTES, BadFile, Choice, Incoming, RowBlock, check_dim

_SAMPLE_ROWS = 1000
_WORD_BYTES_MAX = 1 << 16
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")
_JOINED_NUMBERS = re.compile("[-+.0-9eE]+([,;][-+.0-9eE]*)+")
_AS_WORDS = "mend it, or say --first-column words"


def read_word2vec(path: Path, choice: Choice) -> Incoming:
    """Reads word2vec's text, which is also the format of fastText's `.vec`."""
    number, line = next(_text.lines(path), (1, ""))
    count, dim = _header(line, number)
    return _read_text(path, choice, count, dim)


def read_glove(path: Path, choice: Choice) -> Incoming:
    return _read_text(path, choice, None, 0)


def read_binary(path: Path, choice: Choice) -> Incoming:
    with path.open("rb") as file:
        count, dim = _header(file.readline(100).decode("ascii", "replace"), 1)
        start = file.tell()

    def entries() -> Iterator[tuple[str, bytes]]:
        with path.open("rb") as file:
            file.seek(start)
            data, at, needed = b"", 0, _WORD_BYTES_MAX + 4 * dim
            for row in range(count):
                if len(data) - at < needed:
                    data, at = data[at:] + file.read(BATCH_BYTES), 0
                space = data.find(b" ", at, at + _WORD_BYTES_MAX)
                if space < 0 or (end := space + 1 + 4 * dim) > len(data):
                    raise BadFile(f"it is cut short or damaged at row {row:,}; copy it again")
                # The word2vec tool ends each row with a line end, and gensim does not. It also cuts
                # long words in mid-character, so any bytes are a word.
                word = data[at:space].removeprefix(b"\n").decode(errors="surrogateescape")
                yield word, data[space + 1 : (at := end)]
            if (data[at:] + file.read(2)).strip():
                raise BadFile(
                    f"more follows the {count:,} rows that its first line announces; if it is "
                    "text, say --format word2vec"
                )

    has_words = _has_words(choice, (word for word, _ in entries()))
    key_of = _keying(has_words, "row")

    def batches() -> Iterator[RowBlock]:
        rest, at_once = enumerate(entries()), BATCH_BYTES // (256 + 4 * dim)
        while rows := [(at, key_of(word, at), data) for at, (word, data) in islice(rest, at_once)]:
            places, keys, vectors = zip(*rows, strict=True)
            values = np.frombuffer(b"".join(vectors), "<f4").reshape(-1, dim)
            yield RowBlock(np.array(keys, np.uint64), values, np.array(places))

    return Incoming(dim, count, batches, origin=_origin(has_words), has_words=has_words)


def _header(line: str, number: int) -> tuple[int, int]:
    if not (found := re.fullmatch(r"\s*([0-9]{1,19})\s+([0-9]{1,19})\s*", line)):
        raise BadFile(
            f"line {number:,} should have the number of rows and the dim; for a file without "
            "them, say --format glove"
        )
    return int(found[1]), check_dim(int(found[2]), f"line {number:,}: the dim is")


def _read_text(path: Path, choice: Choice, count: int | None, dim: int) -> Incoming:
    def lines() -> Iterator[tuple[int, str]]:
        return islice(_text.lines(path), 0 if count is None else 1, None)

    first, line = next(lines(), (0, ""))
    after_tab = line.strip(" \t").partition("\t")[2]
    is_tabbed = after_tab.strip() and dim in (0, len(after_tab.split()))
    separator = "\t" if is_tabbed and _text.parse([after_tab.split()[0]]) is not None else " "

    def entries() -> Iterator[tuple[int, str, str]]:
        for number, line in lines():
            word, _, text = line.lstrip(separator).partition(separator)
            if not text or text.isspace():
                between = "a tab" if separator == "\t" else "a space"
                raise BadFile(
                    f"line {number:,} has no values; a line is a word or an id, {between}, and "
                    "the values, with spaces or tabs between them"
                )
            yield number, word, text

    if first and not dim:
        dim = check_dim(len(next(entries())[2].split()), f"line {first:,}: the dim is")
    has_words = _has_words(choice, (word for _, word, _ in entries()))
    key_of = _keying(has_words, "line")

    def rows() -> Iterator[_text.Row]:
        return ((number, key_of(word, number), text) for number, word, text in entries())

    opened = _text.incoming(path, dim, count, rows)
    return replace(opened, origin=_origin(has_words), has_words=has_words)


def _has_words(choice: Choice, column: Iterator[str]) -> bool:
    if choice.first_column is not None:
        return choice.first_column == "words"
    sample = list(islice(column, _SAMPLE_ROWS))
    if sample and all(len(word) > 1 and word[0] == word[-1] == '"' for word in sample):
        raise BadFile(
            "its first column is in quotes throughout; save it without them, or say "
            "--first-column words if they belong to the words"
        )
    if sample and all(_JOINED_NUMBERS.fullmatch(word) for word in sample):
        raise BadFile(
            "its lines start with numbers that commas or semicolons join; put spaces or tabs "
            "between the fields, or say --first-column words if those are words"
        )
    return 2 * sum(bool(_NUMBER.fullmatch(word.strip())) for word in sample) <= len(sample)


def _keying(has_words: bool, place: str) -> Callable[[str, int], int]:
    if has_words:
        return lambda word, _: int(sw.as_keys(word.encode(errors="surrogateescape")))
    return lambda word, at: _text.key_of_id(word.strip(), at, _AS_WORDS, place)


def _origin(has_words: bool) -> str:
    return f"the first column was read as {'words' if has_words else 'ids'}; see --first-column"
