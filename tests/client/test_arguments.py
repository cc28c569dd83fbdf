"""What callers may pass, and what they hear when they may not."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from xxhash import xxh3_64_intdigest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits
from tests.support.sites import fresh_url, raises

GRADS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def table(client):
    return client.table("items", 4, optimizer=sw.SGD(1), initializer=sw.Zeros())


@pytest.mark.parametrize(
    "keys",
    [
        [-1, 0, 1],
        (2**64 - 1, 0, 1),
        range(-1, 2),
        [np.int8(-1), np.uint64(0), 1],
        np.int8([-1, 0, 1]),
        np.array([-1, 0, 1], ">i8"),
        np.array([-1, 9, 0, 9, 1])[::2],
        np.array([-1, 0, 1], object),
        np.frombuffer(b"x" + np.int64([-1, 0, 1]).tobytes(), np.int64, offset=1),
        torch.tensor([-1, 0, 1], dtype=torch.int32),
        pd.Series([-1, 0, 1], index=[5, 6, 7]),
    ],
    ids=lambda keys: type(keys).__name__,
)
def test_keys_of_any_integer_type(table, keys):
    with table.session() as session:
        session.commit(keys, GRADS)
    assert_same_bits(table.pull(np.array([-1, 0, 1])), 0 - GRADS)


@pytest.mark.parametrize(
    "grads",
    [
        GRADS.tolist(),
        GRADS.astype(int).tolist(),
        GRADS.astype(np.float16),
        GRADS.astype(">f4"),
        np.asfortranarray(GRADS, np.float64),
        np.repeat(GRADS, 2, axis=1)[:, ::2],
        torch.tensor(GRADS, requires_grad=True),
        torch.tensor(GRADS, dtype=torch.bfloat16),
        torch.tensor(GRADS.T.copy()).T,
    ],
    ids=lambda grads: type(grads).__name__,
)
def test_gradients_of_any_float_type_and_layout(table, grads):
    with table.session() as session:
        session.commit([1, 2, 3], grads)
    assert_same_bits(table.pull([1, 2, 3]), 0 - GRADS)


def test_strings_are_hashed_with_xxh3(table):
    words = ["", "naïve", "a"]
    with table.session() as session:
        session.commit(words, GRADS)
    encoded = [word.encode() for word in words]
    for keys in (
        encoded,
        np.array(words),
        np.array(encoded),
        np.array(words, object),
        pd.Series(words),
    ):
        assert_same_bits(table.pull(keys), 0 - GRADS)
    assert_same_bits(table.pull([0x2D06800538D394C2, "naïve", 0xE6C632B61E964E1F]), 0 - GRADS)
    assert table.pull("a").shape == (4,)
    assert table.pull([["a"], ["b"]]).shape == (2, 1, 4)
    assert not table.pull(["a\0", "A", 1], missing="zeros").any()
    table.delete("a")
    assert len(table) == 2


def test_strings_of_any_length_and_in_any_form_have_the_keys_of_the_xxhash_package():
    rng = np.random.default_rng(0)
    blobs = [rng.bytes(size) for size in range(2200)]
    assert sw.as_keys(blobs).tolist() == list(map(xxh3_64_intdigest, blobs))
    words = [
        "".join(rng.choice([*"ab\0", *"é商😀" * (n % 2)], n)) + "." * bool(n) for n in range(300)
    ]
    want = [xxh3_64_intdigest(word.encode()) for word in words]
    column, padded = pa.array(["left out", *words]), np.array(words)
    for form in (
        *(words, tuple(words), list(padded), padded, np.repeat(padded, 2)[::2]),
        *(padded.astype(padded.dtype.newbyteorder()), np.char.encode(padded), pd.Index(words)),
        *(column[1:], column.cast(pa.large_binary())[1:], column.dictionary_encode()[1:]),
        *(
            pa.chunked_array([column[1:9], column[:0], column[9:]]),
            pd.Series(words, dtype="string[pyarrow]"),
        ),
    ):
        assert sw.as_keys(form).tolist() == want
    assert sw.as_keys(pa.array([""])).tolist() == want[:1]
    for wrong in (pa.array(["a", None]), ["a", None], ["a", ["b"]], [1, True]):
        with pytest.raises(TypeError, match="integers or strings"):
            sw.as_keys(wrong)


@pytest.mark.parametrize("values", [["a", None, "b"], [7, None, 9]], ids=str)
def test_a_missing_value_is_no_key(values):
    column = pa.array(values)
    for form in (column, pa.chunked_array([column.dictionary_encode()]), pd.Series(values)):
        with pytest.raises(TypeError, match=r"missing|NoneType"):
            sw.as_keys(form)


@pytest.mark.parametrize("text", [bytearray(b"hat"), memoryview(b"hat"), pa.scalar("hat")])
def test_a_string_in_a_buffer_is_not_taken_for_a_key_in_each_byte(text):
    for form in (text, [text], [[text, text]], ("a", text)):
        with pytest.raises(TypeError, match="integers or strings"):
            sw.as_keys(form)


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("shards", [1, 2])
def test_the_last_row_of_a_key_counts_in_an_assign_of_many_requests(shards, replace):
    keys, rows = np.arange(400_000) % 1000, np.arange(400_000.0)[:, None]
    server = sw.Server(fresh_url("shm"), limits=sw.Limits(frame_bytes=1 << 20))
    with server, sw.connect([*server.urls, "local://"][:shards]) as client:
        (table := client.table("t", 1)).assign(keys, rows, replace=replace)
        assert table.pull(keys[:1000]).tolist() == rows[-1000:].tolist()


def test_a_refused_assign_says_that_its_other_requests_stay():
    limits, keys = sw.Limits(frame_bytes=1 << 20), np.arange(300_000)
    server = sw.Server(fresh_url("shm"), limits=limits, max_memory=16 << 20)
    with server, sw.connect(server.urls) as client:
        with raises("out_of_memory", "others may have been applied"):
            (table := client.table("t", 16)).assign(keys, np.ones((len(keys), 16)))
        assert 0 < len(table) < len(keys)


def test_nothing_can_be_assigned_with_slots(client):
    (table := client.table("slotted", 2, optimizer=sw.Adagrad(1.0))).assign([], [], slots=[])
    assert len(table) == 0


def test_every_character_of_a_numpy_string_is_hashed_as_utf8():
    words = [f"{chr(code)}." for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    assert (sw.as_keys(np.array(words)) == sw.as_keys([word.encode() for word in words])).all()
    for half in ("\ud800", "a\udfff"):
        with pytest.raises(ValueError, match="surrogates"):
            sw.as_keys(np.array([half]))


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="numpy 1 has no StringDType")
def test_a_string_dtype_has_the_keys_of_its_strings():
    words = [["", "a\0", "商品" * 3], ["b" * 16, "é" * 300, "absent"]]
    want = sw.as_keys(words)
    for dtype in ("T", np.dtypes.StringDType(na_object="absent")):
        assert sw.as_keys(np.array(words, dtype)).tolist() == want.tolist()
        assert sw.as_keys(np.array(words, dtype).T[::-1]).tolist() == want.T[::-1].tolist()
    assert sw.as_keys(np.empty((2, 1), "T")).tolist() == [[want[0, 0]]] * 2
    with pytest.raises(TypeError, match="not NoneType"):
        sw.as_keys(np.array(["a", None], np.dtypes.StringDType(na_object=None)))


def test_rows_take_the_shape_of_the_keys_and_go_to_out(table):
    table.assign([1, 2, 3], GRADS)
    assert_same_bits(table.pull([[3, 1], [1, 2]]), GRADS[[[2, 0], [0, 1]]])
    assert_same_bits(table.pull(2), GRADS[1])
    out, tensor = np.empty((3, 4), np.float32), torch.empty(3, 4)
    assert table.pull([1, 2, 3], out=out) is out
    table.pull([1, 2, 3], out=tensor)
    assert_same_bits(out, GRADS)
    assert_same_bits(tensor.numpy(), GRADS)


def test_a_wrong_argument_sends_nothing_and_uses_no_step(table):
    read_only = np.frombuffer(bytes(48), np.float32).reshape(3, 4)
    with table.session() as session:
        for failure, says, act in [
            (TypeError, "float64", lambda: session.commit(np.ones(3), GRADS)),
            (TypeError, "not float", lambda: session.commit([1, 2, 3.0], GRADS)),
            (TypeError, "not bool", lambda: session.commit([True, False, True], GRADS)),
            (TypeError, "NoneType", lambda: session.commit(["a", None, "b"], GRADS)),
            (TypeError, "not list", lambda: session.pull([[1], [2, 3]])),
            (ValueError, "64 bits", lambda: session.commit([1, 2, 2**64], GRADS)),
            (TypeError, "int64", lambda: session.commit([1, 2, 3], GRADS.astype(np.int64))),
            (TypeError, "complex", lambda: session.commit([1, 2, 3], GRADS * 1j)),
            (ValueError, r"\(3, 4\), .* not \(4, 3\)", lambda: session.commit([1, 2, 3], GRADS.T)),
            (ValueError, "shape", lambda: session.commit([], GRADS)),
            (ValueError, "lr", lambda: session.commit([1, 2, 3], GRADS, lr=-1)),
            (ValueError, "float32", lambda: session.pull([1, 2, 3], out=np.ones((3, 4)))),
            (ValueError, "shape", lambda: session.pull([1, 2], out=GRADS.copy())),
            (ValueError, "writable", lambda: session.pull([1, 2, 3], out=read_only)),
            (TypeError, "list", lambda: session.pull([1], out=[[0.0] * 4])),
            (ValueError, "missing", lambda: table.pull([1], missing="nan")),
            (ValueError, "rank", lambda: table.session(2, 2)),
            (ValueError, "world", lambda: table.session(0, 65_537)),
            (TypeError, "rank", lambda: table.session("0")),
            (ValueError, "reduce", lambda: table.session(reduce="max")),
            (ValueError, "timeout", lambda: table.session(timeout=-1)),
        ]:
            with pytest.raises(failure, match=says):
                act()
        assert (session.step, table.step, len(table)) == (0, 0, 0)
        assert session.commit([1, 2, 3], GRADS) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"dim": 0},
        {"dim": 65_537},
        {"dim": 4.0},
        {"dim": 4, "optimizer": "adam"},
        {"dim": 4, "optimizer": sw.Adam},
        {"dim": 4, "initializer": 0.1},
        {"dim": 4, "admission": 3},
        {"dim": 4, "evict_after": 0},
        {"dim": 4, "partition": "range"},
        {"dim": 4, "capacity": 10},
        {"optimizer": sw.Adam()},
    ],
    ids=repr,
)
def test_unknown_or_impossible_settings_create_no_table(client, settings):
    with pytest.raises((ValueError, TypeError), match=list(settings)[-1]):
        client.table("items", **settings)
    with raises("unknown_table"):
        client.table("items")


def test_equal_settings_attach_and_each_handle_keeps_its_own_rate(client, table):
    again = client.table("items", 4, optimizer=sw.SGD(2), initializer=sw.Zeros())
    for handle in (again, client.table("items")):
        with handle.session() as session:
            session.commit([1, 2, 3], GRADS)
    assert_same_bits(table.pull([1, 2, 3]), 0 - 3 * GRADS)
    with raises("config_mismatch", "dim=4, not 5; optimizer=SGD.*, not Adam"):
        client.table("items", 5, optimizer=sw.Adam(), initializer=sw.Zeros())


def test_any_text_is_a_name(client):
    names = ["../x", "a\nb", "{0} %s", "表", "\0", "x" * 255]
    assert [client.table(name, 1).name for name in names] == names
    for name in ("", "x" * 256, "\ud800"):
        with pytest.raises(ValueError, match=r"name|surrogate"):
            client.table(name, 1)


def test_what_passes_a_limit_is_refused_before_it_is_sent():
    limits = sw.Limits(chunk_bytes=128, frame_bytes=1 << 16)
    with sw.Server("tcp://127.0.0.1:0", limits=limits) as server, sw.connect(server.urls) as client:
        table = client.table("items", 17)
        with table.session() as session:
            with raises("limit_exceeded", "132 bytes, .* is 128"):
                session.commit([1], np.ones((1, 17)))
            with raises("limit_exceeded", "9,000 keys .* takes 8,182"):
                session.pull(np.arange(9000))
            assert len(session.pull(np.arange(8182))) == 8182
        with raises("limit_exceeded", "70,000 bytes"):
            client.exchange("items", bytes(70_000))
