"""The codec against `struct` and the table of docs/internals/protocol.md."""

import dataclasses
import math
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepwire as sw
from stepwire.wire import Header, Kind, pack, unpack
from tests.support.sites import raises

LAYOUT = struct.Struct("<Qq7IfII")
VALID = {
    "session": 1,
    "step": 0,
    "rank": 0,
    "world": 1,
    "dim": 2,
    "rows": 0,
    "chunk": 0,
    "chunks": 1,
    "kind": 0,
    "learning_rate": 0.5,
    "divisor": 1,
    "version": 1,
}
U32 = [0, 1, 2, 3, 4, 65_535, 65_536, 65_537, 2**20 - 1, 2**20, 2**20 + 1, 2**31, 2**32 - 1]
EDGES = dict.fromkeys(VALID, U32) | {
    "session": [0, 1, 2**63, 2**64 - 1],
    "step": [-(2**63), -1, 0, 2**63 - 1],
    "learning_rate": [0.0, -0.0, 2.0**-149, -(2.0**-149), -1.0, 2.0**127, math.inf, math.nan],
}


def verdict(payload):
    if len(payload) < 56:
        return "truncated"
    session, step, rank, world, dim, rows, chunk, chunks, kind, rate, divisor, version = (
        LAYOUT.unpack_from(payload)
    )
    if not (
        session != 0
        and step >= 0
        and rank < world <= 65_536
        and 1 <= dim <= 65_536
        and chunk < chunks <= 1_048_576
        and kind <= 3
        and 0 <= rate < math.inf
        and divisor in (1, world)
        and version == 1
    ):
        return "bad_header"
    if len(payload) != 56 + rows * (8 + 4 * dim) or (rows and kind != 0):
        return "bad_size"
    return None


def code_of(function, *arguments):
    try:
        function(*arguments)
    except sw.StepwireError as refusal:
        return refusal.code
    return None


@st.composite
def payloads(draw):
    """Valid ones, with any bits at all in the rows."""
    world, chunks = draw(st.integers(1, 65_536)), draw(st.integers(1, 2**20))
    kind, dim = draw(st.sampled_from([0, 0, 0, 1, 2, 3])), draw(st.integers(1, 9))
    rows = 0 if kind else draw(st.integers(0, 5))
    size = rows * (8 + 4 * dim)
    return LAYOUT.pack(
        draw(st.integers(1, 2**64 - 1)),
        draw(st.integers(0, 2**63 - 1)),
        draw(st.integers(0, world - 1)),
        world,
        dim,
        rows,
        draw(st.integers(0, chunks - 1)),
        chunks,
        kind,
        draw(st.floats(0, allow_infinity=False, width=32)),
        draw(st.sampled_from([1, world])),
        1,
    ) + draw(st.binary(min_size=size, max_size=size))


@given(payloads(), st.integers(0, 7))
def test_a_payload_is_read_and_written_as_struct_would(payload, misalignment):
    header, keys, grads = unpack(memoryview(bytes(misalignment) + payload)[misalignment:])
    assert tuple(getattr(header, name) for name in VALID) == LAYOUT.unpack_from(payload)
    assert isinstance(header.kind, Kind)
    assert (keys.dtype, keys.shape) == (np.uint64, (header.rows,))
    assert (grads.dtype, grads.shape) == (np.float32, (header.rows, header.dim))
    assert keys.tobytes() + grads.tobytes() == payload[56:]
    assert pack(header, keys, grads) == payload
    assert pack(dataclasses.replace(header, rows=0), keys, grads.ravel()) == payload


@settings(max_examples=300)
@given(payloads(), st.data())
def test_a_damaged_payload_gets_the_right_code(payload, data):
    damaged = bytearray(payload)
    for at in data.draw(st.lists(st.integers(0, 55), max_size=2)):
        damaged[at] = data.draw(st.integers(0, 255))
    size = data.draw(st.just(len(payload)) | st.integers(0, len(payload) + 9))
    damaged = damaged.ljust(size, b"\0")[:size]
    assert code_of(unpack, damaged) == verdict(damaged)


def test_pack_and_unpack_agree_on_every_pair_of_edges():
    edges = [(name, value) for name, values in EDGES.items() for value in values]
    seen = set()
    for at, first in enumerate(edges):
        for second in edges[at:]:
            fields = VALID | dict([first, second])
            payload = LAYOUT.pack(*fields.values())
            seen.add(want := verdict(payload))
            assert code_of(unpack, payload) == code_of(pack, Header(**fields)) == want, fields
    assert seen == {None, "bad_header", "bad_size"}


def test_the_defaults():
    want = LAYOUT.pack(7, 0, 0, 1, 3, 0, 0, 1, 0, 0.01, 1, 1)
    assert pack(Header(session=7, dim=3)) == want


def test_the_size_is_computed_in_64_bits():
    with raises("bad_size"):  # In 32 bits, 2**28 rows of 16 bytes take none.
        unpack(LAYOUT.pack(*(VALID | {"rows": 2**28}).values()))


@pytest.mark.parametrize("name", VALID)
@pytest.mark.parametrize("value", [-(2**64), 2**130, 10**400])
def test_a_field_never_wraps_around(name, value):
    with raises("bad_header"):
        pack(Header(**VALID | {name: value + 1}))


@pytest.mark.parametrize(
    ("fields", "keys", "shape"),
    [
        ({}, [1, 2], (2, 3)),
        ({}, [1, 2], (1, 4)),
        ({}, [], (1, 2)),
        ({"rows": 3}, [1, 2], (2, 2)),
        ({"kind": Kind.CLOSE}, [1], (1, 2)),
    ],
)
def test_pack_refuses_rows_that_do_not_match(fields, keys, shape):
    with raises("bad_size"):
        pack(Header(**VALID | fields), keys, np.ones(shape))


def test_pack_converts_keys_and_gradients():
    payload = pack(Header(**VALID), [-1, 2**63], np.array([[1.0, 3.0], [2.0, 4.0]]).T)
    assert payload[56:] == struct.pack("<2Q4f", 2**64 - 1, 2**63, 1, 2, 3, 4)


def test_wrong_types_are_named():
    with pytest.raises(TypeError, match="Header, not dict"):
        pack(VALID)
    with pytest.raises(TypeError, match="step must be an integer"):
        pack(Header(**VALID | {"step": 1.0}))
    with pytest.raises(TypeError, match="keys must be integers"):
        pack(Header(**VALID), [1.0], [[1.0, 2.0]])
    with pytest.raises(TypeError, match="bytes-like"):
        unpack("text")


def test_a_refusal_names_the_field():
    with raises("bad_header", "rank must be less than world.*'rank': 5"):
        pack(Header(**VALID | {"rank": 5}))


def test_unpacked_arrays_keep_their_payload_alive():
    payload = bytearray(pack(Header(**VALID), [9], [[1.0, 2.0]]))
    _, keys, grads = unpack(payload)
    with pytest.raises(BufferError):
        payload.clear()
    assert (keys.tolist(), grads.tolist()) == ([9], [[1.0, 2.0]])
