"""Tells a file's format from its start, or says what else it is."""

import re
from itertools import islice
from pathlib import Path

from stepwire.formats import _text
from stepwire.formats._paddle_text import fields_of
from stepwire.formats._rows import BadFile

_START_BYTES = 4 << 20
_OURS = {b"\x93NUMPY": "npy", b"PAR1\x15": "parquet"}
_UNPACK, _SAVE = "unpack it first", "load it, and save the matrix with numpy.save"
_OTHERS = {
    b"\x1f\x8b": f"compressed with gzip; {_UNPACK}",
    b"BZh91AY": f"compressed with bzip2; {_UNPACK}",
    b"\xfd7zXZ": f"compressed with xz; {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"compressed with zstd; {_UNPACK}",
    b"PK\x03\x04": f"a zip archive, as .npz, .pt and .xlsx files are; {_UNPACK}, or {_SAVE}",
    b"\x89HDF": f"HDF5; {_SAVE}",
    b"ARROW1\0": "an Arrow or Feather file; save it as Parquet",
    b"GGUF\x03": f"a GGUF model; {_SAVE}",
    b"SQLite format 3\0": "an SQLite database; save its table as Parquet",
    b"\xba\x16\x4f\x2f": "a whole fastText model; import the .vec file that goes with it",
    b"version https://git-lfs": "a pointer that Git LFS left in a file's place; run `git lfs pull`",
    **{
        bytes([0x80, protocol]): f"a Python pickle, as gensim's and Paddle's models are; {_SAVE}"
        for protocol in range(2, 6)
    },
}
_WORD2VEC_HEADER = re.compile(rb"[0-9]+ [0-9]+\n")
_ROW_OF_TEXT = re.compile(rb"\s*[^\0-\x08\n]+?[ \t][-+.,0-9eE]+[ \t]*([\r\n]|\Z)")
_UNPRINTABLE = re.compile(rb"[^\s -~]")
_CONTROL = re.compile(rb"[\0-\x08]")


def format_of_file(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if start[4:9] == b"\0\0\0\0{" and any(start[:4]):
        return "safetensors"
    if start[:4] == bytes(4):
        return "selected-rows"
    for magic, name in _OURS.items():
        if start.startswith(magic):
            return name
    for magic, what in _OTHERS.items():
        if start.startswith(magic):
            raise BadFile(f"it is {what}")
    if start[257:263] in (b"ustar\0", b"ustar "):
        raise BadFile(f"it is a tar archive; {_UNPACK}")
    if header := _WORD2VEC_HEADER.match(start):
        rest = start[header.end() :]
        is_binary = not _ROW_OF_TEXT.match(rest) and _UNPRINTABLE.search(rest)
        return "word2vec-binary" if is_binary else "word2vec"
    if b"\0" in start[:100] and len(_CONTROL.findall(start[:100])) > start[:100].count(0):
        raise BadFile("it is neither text nor in a binary format that --format lists")
    return _format_of_text(path)


def _format_of_text(path: Path) -> str:
    if not (first := list(islice(_text.lines(path), 2))):
        return "paddle-text"
    number, line = first[0]
    fields = fields_of(line)
    whole = [bool(_text.WHOLE_NUMBER.fullmatch(each)) for each in fields[:4]]
    if whole == [True, True]:
        return "word2vec"
    if whole == [True] * 4 and len(fields) == 5 and "," in fields[4]:
        return "paddle-common"
    if whole[:2] == [True, True] and int(fields[1]) == len(fields) - 2:
        return "paddle-text"
    if whole[:1] == [True] and path.with_suffix(".meta").is_file():
        return "paddle-common"
    if whole[:2] == [True, True]:
        raise BadFile(
            f"line {number:,} starts with two whole numbers, and the second is not the count of "
            "the values after it, as it is in the text of Paddle Fluid's LargeScaleKV. If the file "
            "is from Paddle's MemorySparseTable, say --format paddle-memory and --dim; if each "
            "line is an id and its values, --format glove"
        )
    if len(fields) > 1 and _text.parse(fields[-1:]) is not None:
        return "glove"
    if re.match(r'\s*(\[\s*[\[{"0-9-]|[\[{]\s*$|\{\s*")', line):
        raise BadFile("it is JSON, which is not read; save its rows as Parquet")
    if re.search("[,;]", line):
        raise BadFile(
            f"line {number:,} has commas or semicolons, as CSV has, which is not read; put spaces "
            "between the values and a point before decimals, or save it as Parquet"
        )
    raise BadFile(
        f"line {number:,}, {_text.quote(line.strip())}, is not a row; remove any title, heading or "
        "comment, so that each line is an id or a word and then its values"
    )
