"""word2vec, fastText and GloVe files, as gensim writes them and as people save them."""

from pathlib import Path

import numpy as np
import pytest
from gensim.models import KeyedVectors

import stepwire as sw
from stepwire.formats import _word_vectors
from tests.support.exports import by_key

WORDS = [
    "</s>",
    "cat",
    "#",
    '"',
    "7",
    "été",
    ".\xa0.",
    "\x85",
    "a\u2028b",
    "\ufffd",
    "\x1f",
    "a\tb",
]
VECTORS = np.random.default_rng(0).standard_normal((len(WORDS), 3), np.float32)
PETS = by_key(sw.as_keys(["cat", "dog"]), [[0.5, -1], [2, 3]])
GLOVE = "cat 0.5 -1\ndog 2 3\n"


def imported(stepwire, text, *flags):
    Path("file").write_bytes(text.encode() if isinstance(text, str) else text)
    return stepwire("import", "items", "file", *flags), stepwire.rows("items")


@pytest.mark.parametrize(
    ("kind", "options"),
    [("word2vec", {}), ("glove", {"write_header": False}), ("word2vec-binary", {"binary": True})],
)
def test_what_gensim_writes_arrives_bit_for_bit(stepwire, kind, options):
    vectors = KeyedVectors(3)
    vectors.add_vectors(WORDS, VECTORS)
    vectors.save_word2vec_format("file", **options)
    assert f"file: {kind}, 12 rows of dim 3" in stepwire("inspect", "file")
    assert "read as words" in stepwire("import", "items", "file")
    assert stepwire.client.table("items").pull(WORDS).tobytes() == VECTORS.tobytes()


def test_the_word2vec_tools_binary_rows_cross_batches(stepwire, monkeypatch):
    monkeypatch.setattr(_word_vectors, "BATCH_BYTES", 70_000)
    words = [b"w%d\xc3" % number for number in range(9000)]  # Each is cut in mid-character.
    values = np.random.default_rng(0).standard_normal((len(words), 5), np.float32)
    rows = [word + b" " + row.tobytes() + b"\n" for word, row in zip(words, values, strict=True)]
    assert imported(stepwire, b"9000 5\n" + b"".join(rows))[1] == by_key(sw.as_keys(words), values)


@pytest.mark.parametrize("header", ["", "2 2\n"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", " \n"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("t ", "t\t").replace("g ", "g\t"),
        lambda text: " " + text.replace(" ", "   ").replace("\n", "\n  "),
    ],
    ids=["fasttext", "windows", "blank lines", "tabs", "one tab", "aligned"],
)
def test_text_as_it_is_saved_gives_the_same_table(stepwire, header, saved):
    assert imported(stepwire, saved(header + GLOVE))[1] == PETS


def test_after_a_tab_a_word_may_hold_spaces(stepwire):
    _, rows = imported(stepwire, "route 66\t1\t2\nnew york\t3\t4\n")
    assert rows == by_key(sw.as_keys(["route 66", "new york"]), [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("flags", "kind", "keys"),
    [([], "ids", [7, -1]), (["--first-column", "words"], "words", ["7", "-1"])],
)
def test_numbers_are_ids_unless_the_flag_says_words(stepwire, flags, kind, keys):
    said, rows = imported(stepwire, "2 1\n7 0.5\n-1 1.5\n", *flags)
    assert f"read as {kind}" in said
    assert rows == by_key(sw.as_keys(keys), [[0.5], [1.5]])


@pytest.mark.parametrize(
    ("data", "says"),
    [
        ("3 2\n" + GLOVE, "should have 3 rows, but has 2"),
        ("1 2\n" + GLOVE, "should have 1 rows, but has 2"),
        (GLOVE + "new york 1 2\n", "line 3: the value 'york' is not a number"),
        (GLOVE + "cow 1 2 3\n", "line 3: the dim is 2, but the line has 3"),
        (GLOVE + "cow\n", "line 3 has no values"),
        (GLOVE + "cat 1 1\n", "lines 1 and 3 both have the same word"),
        (GLOVE + "cow 1 nan\n", "line 3: value 2 is NaN"),
        (("2 1\ncafé 1\nthé 2\n").encode("cp1252"), "line 2 is not UTF-8"),
        ("</s> 0.5\n7 0.5\n9 0.5\n", "'</s>' is not a whole number; mend it, or say --first-col"),
        ("0.5 0.25\n1.5 2.5\n", "the id '0.5' is written as a float"),
        ('"cat" 0.5\n"dog" 1\n', "in quotes throughout"),
        ("word x y\n" + GLOVE, "remove any title, heading or comment"),
        ("7;2;0.5 -1\n9;2;1 3\n", "numbers that commas or semicolons join"),
        ("cat,0.5,1\n", "as CSV has"),
        (b"2 2\ncat " + bytes(8) + b"dog " + bytes(7), "cut short or damaged at row 1"),
        (b"1 2\ncat " + bytes(8) + b"dog " + bytes(8), "more follows the 1 rows"),
    ],
)
def test_a_bad_file_names_its_fault_and_changes_nothing(stepwire, data, says):
    Path("file").write_bytes(data.encode() if isinstance(data, str) else data)
    assert says in stepwire.fails("import", "items", "file")
    assert not stepwire.client.stats()[0]["tables"]
