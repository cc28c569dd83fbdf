import ctypes
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from stepwire.wire import Header, pack
from tests.library import c
from tests.support.sites import raises

KEYS, GRADS = np.array([7, 2**64 - 1], np.uint64), np.arange(6, dtype=np.float32).reshape(2, 3)
PAYLOAD = pack(Header(session=9, step=4, rank=1, world=2, dim=3, divisor=2), KEYS, GRADS)


def header():
    return c.Header(9, 4, 1, 2, 3, 2, 0, 1, 0, 0.01, 2, 1)


def test_pack_gives_the_size_and_then_pythons_bytes():
    size = c.result(c.pack, byref(header()), None, None, None, 0, kind=c_size_t)
    out = ctypes.create_string_buffer(size)
    with raises("bad_size", "takes 96 bytes, but there is room for 95"):
        c.result(c.pack, byref(header()), KEYS, GRADS, out, size - 1, kind=c_size_t)
    assert out.raw == bytes(size)
    assert c.result(c.pack, byref(header()), KEYS, GRADS, out, size, kind=c_size_t) == size
    assert out.raw == PAYLOAD == bytes(header()) + KEYS.tobytes() + GRADS.tobytes()


def test_unpack_points_into_a_payload_that_is_aligned():
    found, keys, grads = c.Header(), c_void_p(), c_void_p()
    aligned = np.frombuffer(PAYLOAD, np.uint64).copy()
    c.unpack(aligned, len(PAYLOAD), byref(found), byref(keys), byref(grads))
    assert bytes(found) == bytes(header())
    assert (keys.value - aligned.ctypes.data, grads.value - aligned.ctypes.data) == (56, 72)

    shifted = np.frombuffer(b" " + PAYLOAD, np.uint8)[1:]
    c.check(shifted, len(PAYLOAD))
    c.unpack(shifted, len(PAYLOAD), byref(found), None, None)
    with raises("bad_argument", "boundary of 8"):
        c.unpack(shifted, len(PAYLOAD), byref(found), byref(keys), None)


def test_each_kind_of_bad_payload():
    with raises("truncated", "55 bytes"):
        c.check(PAYLOAD, 55)
    with raises("bad_size", "96 bytes, but this one has 95"):
        c.check(PAYLOAD, 95)
    with raises("bad_header", "session must not be 0"):
        c.check(bytes(8) + PAYLOAD[8:], 96)
