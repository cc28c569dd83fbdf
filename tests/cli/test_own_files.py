"""numpy's, Parquet's and Paddle's later files, and those that are only named."""

import bz2
import io
import lzma
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stepwire as sw
from stepwire._disk._crc32c import crc32c
from stepwire.formats import _npy, _parquet, _sorted_table
from stepwire.formats._protobuf import take_varint, varint
from tests.support.exports import by_key, sample
from tests.support.sites import PATIENCE

VALUES = np.arange(30.0).reshape(10, 3) / 4
IDS, WORDS = np.arange(10) * -7, [f"é {number}" for number in range(10)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(_npy, "BATCH_BYTES", 100)
    monkeypatch.setattr(_parquet, "BATCH_BYTES", 1000)


def refusal(stepwire, *arguments):
    said = stepwire.fails("import", "items", *arguments)
    assert not stepwire.client.stats()[0]["tables"]
    return said


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
def test_a_matrix_of_any_layout_is_numbered_from_0(stepwire, dtype, order):
    np.save("m.npy", VALUES.astype(dtype, order))
    stepwire("import", "items", "m.npy")
    assert stepwire.rows("items") == by_key(range(10), VALUES)


@pytest.mark.parametrize("keys", [IDS, IDS.astype(">i2"), WORDS, np.char.encode(WORDS, "utf-8")])
def test_a_second_file_gives_a_matrix_its_keys(stepwire, keys):
    np.save("m.npy", VALUES), np.save("k.npy", keys)
    stepwire("import", "items", "m.npy", "--keys", "k.npy")
    assert stepwire.rows("items") == by_key(sw.as_keys(keys), VALUES)


def test_a_bad_npy_is_refused(stepwire):
    np.save("m.npy", VALUES), np.save("few.npy", IDS[:3]), np.save("o.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("m.npy").read_bytes()[:-1])
    assert "a .npy of int64 [3]" in refusal(stepwire, "few.npy")
    assert "few.npy has int64 [3]" in refusal(stepwire, "m.npy", "--keys", "few.npy")
    assert "not a whole .npy" in refusal(stepwire, "cut.npy")
    assert "other than object" in refusal(stepwire, "o.npy")
    assert "--dim means nothing" in refusal(stepwire, "m.npy", "--dim", 3)


def lists(kind):
    return pa.array(VALUES.tolist(), kind)


@pytest.mark.parametrize(
    ("columns", "flags", "keys"),
    [
        ({"id": IDS, "features": lists(pa.list_(pa.float32())), "score": VALUES[:, 0]}, [], IDS),
        ({"v": lists(pa.large_list(pa.float64())), "word": WORDS}, [], WORDS),
        ({"word": pa.array(WORDS).dictionary_encode(), "v": lists(None)}, [], WORDS),
        ({"id": IDS, **dict(zip("cab", VALUES.T, strict=True))}, [], IDS),
        ({"v": lists(None)}, ["--keys", ""], range(10)),
        (
            {"id": IDS, "word": WORDS, "other": [[1.0]] * 10, "v": lists(None)},
            ["--keys", "word", "--values", "v"],
            WORDS,
        ),
    ],
    ids=["spark", "words", "categories", "wide", "numbered", "named"],
)
def test_parquet_in_each_usual_layout(stepwire, columns, flags, keys):
    pq.write_table(pa.table(columns), "file", row_group_size=4)
    stepwire("import", "items", "file", *flags)
    assert stepwire.rows("items") == by_key(sw.as_keys(list(keys)), VALUES)


@pytest.mark.parametrize(
    ("columns", "says"),
    [
        ({"id": [1, None], "v": [[1.0], [2.0]]}, "row 1: 'id' is null"),
        ({"id": [1, 2], "v": [[1.0], None]}, "row 1: 'v' is null"),
        ({"id": [1, 2], "v": [[1.0], [None]]}, "row 1: value 1 of id 2 is NaN"),
        ({"id": [1, 2], "v": [[1.0], [2.0, 3.0]]}, "row 1 has 2 values, but row 0 has 1"),
        ({"id": [1], "v": [[1.0]], "w": [[1.0]]}, "with --values"),
        ({"id": [1], "name": ["a"], "v": [[1.0]]}, "with --keys"),
        ({"id": [1.0], "v": [[1.0]]}, "with --keys"),
        ({"id": [1], "score": [1.0], "v": [{"values": [1.0]}]}, "vector_to_array"),
    ],
)
def test_bad_parquet_is_refused(stepwire, columns, says):
    pq.write_table(pa.table(columns), "file")
    assert says in refusal(stepwire, "file")


def test_pyarrow_reads_an_export_and_damage_to_one_is_found(stepwire):
    keys, values = sample()
    stepwire.fill("t", keys, values)
    stepwire("export", "t", "t.parquet")
    read = pq.read_table("t.parquet")
    rows = read["values"].combine_chunks().flatten().to_numpy().reshape(-1, 5)
    assert by_key(read["keys"].to_numpy(), rows) == by_key(keys, values)
    data = bytearray(Path("t.parquet").read_bytes())
    data[len(data) // 2] ^= 1
    Path("t.parquet").write_bytes(data)
    assert "it is damaged" in stepwire.fails("inspect", "t.parquet")


def test_a_directory_of_parts_is_one_table(stepwire):
    Path("d").mkdir(), Path("d/_SUCCESS").touch(), Path("d/.part-0.parquet.crc").write_text("?")
    table = pa.table({"id": IDS, "v": lists(None)})
    for number, part in enumerate([table[:0], table[:6], table[6:]]):
        pq.write_table(part, f"d/part-{number}.parquet")
    assert "parquet, 10 rows of dim 3" in stepwire("inspect", "d")
    stepwire("import", "items", "d")
    assert stepwire.rows("items") == by_key(IDS, VALUES)
    pq.write_table(table[7:8], "d/part-3.parquet")
    assert "rows 1 of part-2.parquet and 0 of part-3.parquet" in stepwire.fails("inspect", "d")


@pytest.mark.parametrize("end", ["", ","])
def test_paddles_common_table_gives_the_weights_that_its_meta_names(stepwire, end):
    Path("e.block0.txt").write_text(f"7\t3\t0\t1\t9,0.5,0.25,8{end}\n5\t1\t0\t1\t9,1,2,8{end}\n")
    assert "e.block0.meta" in refusal(stepwire, "e.block0.txt")
    meta = "param=e\nshard_id=0\nrow_names=A,Param,LearningRate\nrow_dims=1,2,1\ncount=%d\n"
    Path("e.block0.meta").write_text(meta % 3)
    assert "should have 3 rows" in refusal(stepwire, "e.block0.txt")
    Path("e.block0.meta").write_text(meta % 2)
    stepwire("import", "items", ".")
    assert stepwire.rows("items") == by_key([7, 5], [[0.5, 0.25], [1, 2]])
    stepwire("import", "first", "e.block0.txt", "--dim", 1)
    assert stepwire.rows("first") == by_key([7, 5], [[9], [9]])


@pytest.mark.parametrize(
    ("rule", "first_slots", "other_slots"),
    [
        ("naive", 0, 0),
        ("adagrad", 1, 1),
        ("std-adagrad", 1, 2),
        ("adam", 4, 6),
        ("shared-adam", 4, 4),
    ],
)
def test_paddles_memory_table_gives_weights_and_no_slots(stepwire, rule, first_slots, other_slots):
    start = "-1 0 1.5 3 1 0.5" + " 9" * first_slots
    Path("part-0").write_text(f"5 {start}\n7 {start} 0.25 2{' 9' * other_slots}\n")
    flags = ["part-0", "--format", "paddle-memory", "--paddle-rule", rule]
    assert "--format paddle-memory" in refusal(stepwire, "part-0")
    assert "give it with --dim" in refusal(stepwire, *flags)
    assert "line 2 has" in refusal(stepwire, *flags, "--dim", 4)
    stepwire("import", "items", *flags, "--dim", 3)
    assert stepwire.rows("items") == by_key([5, 7], [[0.5, 0, 0], [0.5, 0.25, 2]])


def with_snappy(index, spoil=bytes):
    """An export's index has its one block of data first, and then the empty block of filters."""
    block = index[: take_varint(io.BytesIO(index[-48:])) - 5]
    packed, out, handles = spoil(bytes(cramjam.snappy.compress_raw(block))), b"", []
    handle, restarts = varint(0) + varint(len(packed)), bytes([0, 0, 0, 0, 1, 0, 0, 0])
    listing = bytes([0, 1, len(handle), 255]) + handle + restarts
    for each in (packed + b"\1", restarts + b"\0", listing + b"\0"):
        handles.append(varint(len(out)) + varint(len(each) - 1))
        out += each + _sorted_table.masked(crc32c(0, each)).to_bytes(4, "little")
    return out + b"".join(handles[1:]).ljust(40, b"\0") + index[-8:]


def test_a_tensorflow_index_may_be_compressed_with_snappy(stepwire):
    stepwire.fill(name := "layer/" * 9, IDS, VALUES)
    stepwire("export", name, "t.ckpt")
    plain = (index := Path("t.ckpt.index")).read_bytes()
    index.write_bytes(with_snappy(plain))
    assert index.stat().st_size < len(plain)
    stepwire("import", "items", "t.ckpt")
    assert stepwire.rows("items") == by_key(IDS, VALUES)
    for spoil in (lambda packed: packed[:-3], lambda packed: varint(2**32 - 1) + packed[1:]):
        index.write_bytes(with_snappy(plain, spoil))
        assert "its index is damaged" in stepwire.fails("inspect", "t.ckpt")


def test_only_a_compressed_index_needs_the_extra(stepwire):
    def import_without_cramjam():
        script = "import sys; sys.modules['cramjam'] = None; import stepwire.__main__"
        command = [sys.executable, "-c", script, "import", "items", "t.ckpt"]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)

    stepwire.fill("saved", IDS, VALUES)
    stepwire("export", "saved", "t.ckpt")
    plain = (index := Path("t.ckpt.index")).read_bytes()
    index.write_bytes(with_snappy(plain))
    refused = import_without_cramjam()
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert 'pip install "stepwire[snappy]"' in refused.stderr
    index.write_bytes(plain)
    assert import_without_cramjam().returncode == 0
    assert stepwire.rows("items") == by_key(IDS, VALUES)


@pytest.mark.parametrize(
    ("write", "says"),
    [
        (lambda file: np.savez(file, VALUES), "a zip archive, as .npz"),
        (lambda file: pickle.dump(VALUES, file), "a Python pickle"),
        (lambda file: file.write(bz2.compress(b"a 1\n")), "bzip2"),
        (lambda file: file.write(lzma.compress(b"a 1\n")), "xz"),
        (lambda file: file.write(cramjam.zstd.compress(b"a 1\n")), "zstd"),
        (lambda file: file.write(tarfile.TarInfo("a").tobuf()), "a tar archive"),
        (lambda file: pa.ipc.new_file(file, pa.schema([])).close(), "Arrow or Feather"),
        (lambda file: file.write((793712314).to_bytes(8, "little")), "a whole fastText model"),
        (lambda file: file.write(b'{"cat": [0.5, 1]}\n'), "JSON"),
        (lambda file: file.write(bytes(range(256))), "neither text nor"),
    ],
)
def test_a_file_that_is_not_read_is_named_for_what_it_is(stepwire, write, says):
    with Path("file").open("wb") as file:
        write(file)
    assert says in refusal(stepwire, "file")
