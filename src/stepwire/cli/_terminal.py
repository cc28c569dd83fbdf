"""Keeps names as plain text: they may hold line breaks, or a terminal's escapes."""

import sys
import unicodedata
from collections.abc import Sequence


def plain(text: object) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


def say(line: object) -> None:
    """Escapes the letters of a name that the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(plain(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def complain(message: object) -> None:
    print(f"stepwire: {plain(message)}", file=sys.stderr)


def in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB" if power else f"{size} B"


def print_columns(rows: Sequence[Sequence[str]], alignments: str) -> None:
    """`alignments` has < or > for each column."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            f"{cell:{alignment}{width + len(cell) - _width(cell)}}"
            for cell, alignment, width in zip(row, alignments, widths, strict=True)
        ]
        say("  " + "  ".join(cells).rstrip())


def _width(text: str) -> int:
    marks = sum(unicodedata.category(each) in ("Mn", "Me") for each in text)
    return len(text) - marks + sum(unicodedata.east_asian_width(each) in "WF" for each in text)
