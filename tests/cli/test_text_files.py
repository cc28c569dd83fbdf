"""Paddle's text, as people save and type it."""

import gzip
from pathlib import Path

import pytest

from stepwire.formats import _text
from tests.support.exports import by_key

CLEAN = "7\t2\t0.5 -1\n18446744073709551615\t2\t1e-05 3\n0\t2\t0 100\n"
ROWS = by_key([7, 0], [[0.5, -1], [0, 100]]) | by_key([-1], [[1e-5, 3]])
SAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\t\t\n\n"),
    "spaces for tabs": CLEAN.replace("\t", "    "),
    "tabs for spaces": CLEAN.replace(" ", "\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0").replace("\t", "\xa0"),
    "trailing spaces": CLEAN.replace("\n", " \t \n"),
    "indented": "".join(f"  {line}" for line in CLEAN.splitlines(True)),
    "quoted": '"' + CLEAN.replace("\t", '"\t"').replace("\n", '"\n"')[:-1],
    "negative id": CLEAN.replace("18446744073709551615", "-1"),
    "other spellings": "+007\t02\t.50 -1.\n-1\t2\t1E-5 +3\n0\t2\t0.0 1e+2\n",
    "all at once": "\ufeff\r\n7 2 0.5 -1 \r\n\r\n-1 2  1e-05 3\r\n0 2 0 100  ",
}


@pytest.fixture(autouse=True, params=[1 << 20, 20], ids=["one batch", "small batches"])
def batch_size(request, monkeypatch):
    monkeypatch.setattr(_text, "_BATCH_CHARACTERS", request.param)


@pytest.mark.parametrize("how", SAVED)
def test_it_gives_the_same_table(stepwire, how):
    Path("file").write_bytes(SAVED[how].encode())
    stepwire("import", "items", "file")
    assert stepwire.rows("items") == ROWS


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("id\tdim\tvalues", "the id 'id' is not a whole number"),
        ("1.23457E+18\t2\t1 2", "the id '1.23457E+18' is written as a float"),
        ("1_0\t2\t1 2", "the id '1_0' is not"),
        ("9,2,1,2", "with tabs or spaces between them"),
        ("18446744073709551616\t2\t1 2", "does not fit in 64 bits"),
        ("-9223372036854775809\t2\t1 2", "does not fit in 64 bits"),
        ("9", "it ends after the id"),
        ("9\t2\t", "it ends after the dim"),
        ("9\t0.5 2", "the dim '0.5' is not a count"),
        ("9\t3\t1 2 3", "the dim is 3, but line 1 has 2"),
        ("9\t2\t1", "the dim is 2, but the line has 1 values"),
        ("9\t2\t1 2 3", "the dim is 2, but the line has 3 values"),
        ("9\t2\t1,5 2", "the value '1,5' is not a number; put spaces between values, and a point"),
        ("9\t2\t1 2 # note", "the value '#' is not a number"),
        ("9\t2\t1 1_0", "the value '1_0' is not a number"),
        ("9\t2\t1 nan", "value 2 of id 9 is NaN"),
        ("9\t2\t1e39 1", "value 1 of id 9 is infinite as a float32"),
        ("-1\t2\t1 2", "lines 2 and 5 both have id"),
        pytest.param("9\t2\t" + "1 " * 3_000_000, "4,194,304 characters or more", id="long"),
    ],
)
def test_anything_else_names_the_line_and_the_cause(stepwire, line, says):
    Path("file").write_text(f"{CLEAN}\n{line}\n8\t2\t1 1\n")
    table = stepwire.client.table("items", 2)
    said = stepwire.fails("import", "items", "file")
    assert says in said
    assert "file: line 5" in said or "and 5" in said
    assert len(table) == 0


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (CLEAN.encode("utf-16"), "line 1 is not UTF-8"),
        (CLEAN.encode("utf-16-be"), "line 1 is not UTF-8"),
        (gzip.compress(CLEAN.encode()), "compressed with gzip"),
        (b"1\t70000\t" + b"1 " * 70_000, "the dim is 70000, but a table's is from 1 to 65,536"),
        (b"\n", "it has no rows"),
    ],
    ids=["utf-16", "utf-16-be", "gzip", "wide", "empty"],
)
def test_a_file_that_is_no_table_says_why(stepwire, data, says):
    Path("file").write_bytes(data)
    assert says in stepwire.fails("import", "items", "file")


@pytest.mark.parametrize("command", [["import", "items"], ["inspect"]], ids=lambda c: c[0])
def test_a_file_cut_anywhere_in_its_last_line_never_passes_in_silence(stepwire, command):
    last = "8\t2\t0.5 -3.14159e-05"
    for size in range(1, len(last) + 1):
        Path("file").write_text(CLEAN + last[:size])
        status, _, said = stepwire.run([*command, "file"])
        value = last[:size].split()[-1]
        assert ("line 4" if status else f"may be cut inside its last value, {value};") in said


def test_a_file_typed_with_no_last_line_end_gives_the_same_table(stepwire):
    Path("file").write_text(CLEAN.rstrip())
    assert stepwire.run(["import", "items", "file"])[0] == 0
    assert stepwire.rows("items") == ROWS


@pytest.mark.parametrize("slot", ["0", "-1", "6048"])
def test_a_file_from_paddles_later_server_says_which_paddle_is_meant(stepwire, slot):
    Path("file").write_text(f"1001 {slot} 0 0.1 1 0 0.0123 0.0004\n")
    said = stepwire.fails("import", "items", "file")
    assert "Paddle Fluid's LargeScaleKV" in said
    assert "MemorySparseTable" in said
