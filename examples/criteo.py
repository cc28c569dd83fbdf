"""Reads Criteo's format.

Each line has a label, 13 integers and 26 hexadecimal categories. Tabs separate them, and a missing
one is empty.
"""

import csv
from pathlib import Path
from typing import NamedTuple

import pandas as pd

FIELDS = (
    [(r"[01](\.0)?", "0 or 1")]
    + [(r"([+-]?\d+(\.0)?)?", "an integer")] * 13
    + [("[0-9a-f]*", "hexadecimal")] * 26
)


class Clicks(NamedTuple):
    clicked: pd.Series
    counts: pd.DataFrame  # A missing one is NaN.
    categories: pd.DataFrame


def read(path: Path) -> Clicks:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = dict(enumerate(csv.reader(file, delimiter="\t"), 1))
    lines = {number: line for number, line in lines.items() if "".join(line).strip()}
    for number, line in lines.items():
        if len(line) < len(FIELDS) or any(line[len(FIELDS) :]):
            raise ValueError(f"line {number} has {len(line)} tab-separated fields, not 40")
    table = pd.DataFrame([line[:40] for line in lines.values()], list(lines), range(40), "str")
    for field, (pattern, meaning) in enumerate(FIELDS):
        table[field] = values = table[field].str.strip().str.lower()
        for number, value in values[~values.str.fullmatch(pattern)].items():
            raise ValueError(f"line {number}, field {field + 1}: {value!r} is not {meaning}")
    counts = table.iloc[:, 1:14].apply(pd.to_numeric).astype(float)
    return Clicks(table[0].str.startswith("1"), counts, table.iloc[:, 14:])


def training_lines(clicked: pd.Series) -> int:
    """The rest are held out."""
    count = len(clicked) * 4 // 5
    if clicked.iloc[count:].nunique() < 2:
        raise ValueError("the last 20% of the lines need both labels, to give an AUC")
    return count
