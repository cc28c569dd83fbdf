"""A file for `stepwire import`, in any of its formats.

The pieces are flags and a format, the file, and TensorFlow's data file or safetensors' tensors.

The rows read must be finite, unique and as many as were counted.
"""

import contextlib
from unittest import mock

import numpy as np

from stepwire.formats import _sorted_table, _tensorflow
from stepwire.formats._checking import check
from stepwire.formats._registry import READERS, WRITERS, format_of, open_rows
from stepwire.formats._rows import BadFile, Choice, Outgoing
from tests.fuzz import pieces

GUESS_FORMAT, RAW, NAME_VALUES, NO_KEYS = 1, 2, 4, 8
_FORMATS = list(READERS)


@contextlib.contextmanager
def _unchecked():
    with (
        mock.patch.object(_sorted_table, "crc32c", pieces.any_checksum),
        mock.patch.object(_tensorflow, "crc32c", pieces.any_checksum),
    ):
        yield


def _read(path, kind, choice):
    rows = open_rows(path, kind, choice)
    count, seen = check(rows, lambda _: None), set()
    for keys, values, _ in rows.batches():
        assert (keys.dtype, values.dtype) == (np.uint64, np.float32)
        assert values.shape == (len(keys), rows.dim)
        assert np.isfinite(values).all()
        seen.update(keys.tolist())
    assert len(seen) == count
    assert rows.count in (None, count)


def run(data, folder):
    head, first, second, *_ = *pieces.split(data), b"", b""
    flags, number, *_ = head + bytes(2)
    kind, path = _FORMATS[number % len(_FORMATS)], folder / "t"
    if kind == "tensorflow":
        (folder / "t.index").write_bytes(first)
        (folder / "t.data-00000-of-00001").write_bytes(second)
    elif kind == "safetensors" and not flags & RAW:
        path.write_bytes(len(first).to_bytes(8, "little") + first + second)
    else:
        path.write_bytes(first + second)
    values = "t-values" if kind == "tensorflow" else "values"
    choice = Choice("" if flags & NO_KEYS else None, values if flags & NAME_VALUES else None)
    if kind in ("paddle-common", "paddle-memory"):
        choice = choice._replace(dim=2)
    try:
        with contextlib.nullcontext() if flags & RAW else _unchecked():
            _read(path, format_of(path) if flags & GUESS_FORMAT else kind, choice)
    except BadFile:
        return False
    except FileNotFoundError as missing:  # The command reports it in a line, as it does a BadFile.
        if not missing.filename.startswith(f"{path}.data-"):
            raise
        return False
    return True


def seeds(folder):
    for count, dim in ((3, 2), (1, 1)):
        keys = np.array([5, 2**64 - 1, 0], np.uint64)[:count]
        values = np.linspace(-1, 1e9, count * dim, dtype=np.float32).reshape(count, dim)
        for number, (kind, write) in enumerate(WRITERS.items()):
            write(path := folder / kind, Outgoing("t", dim, count, [(keys, values)]))
            if kind == "tensorflow":
                ends = ("index", "data-00000-of-00001")
                files = [(folder / f"{kind}.{end}").read_bytes() for end in ends]
            else:
                files = [path.read_bytes()]
            yield pieces.join([bytes([GUESS_FORMAT | RAW, number]), *files])
            if kind == "safetensors":
                middle = 8 + int.from_bytes(files[0][:8], "little")
                files = [files[0][8:middle], files[0][middle:]]
            yield pieces.join([bytes([0, number]), *files])
    np.save(folder / "t.npy", values)
    for kind, data in {
        "npy": (folder / "t.npy").read_bytes(),
        "word2vec": b"2 1\ncat 0.5\ndog 1\n",
        "word2vec-binary": b"1 1\ncat \0\0\0?\n",
        "glove": b"7 0.5 1\n9 2 3\n",
        "paddle-common": b"7\t1\t0\t1\t0.5,1,0,\n",
        "paddle-memory": b"7 -1 0 1 2 0 0.5 3 0.25 3\n",
    }.items():
        yield pieces.join([bytes([RAW, _FORMATS.index(kind)]), data])
