"""A null pointer or a bad size is a status and a message, in every function of the header."""

import contextlib
import ctypes
from ctypes import byref

import numpy as np
import pytest

from stepwire.transports import listen
from stepwire.wire import Header, pack
from tests.library import c
from tests.library.test_messages import listening, owned
from tests.support.sites import fresh_url, raises

FALLIBLE = [name for name, listed in c.FUNCTIONS.items() if listed and listed[-1][1] == "error"]
MAY_BE_NULL = {
    *(("listen", "options"), ("dial", "options"), ("coordinator_create", "options")),
    *(("pack", "out"), ("unpack", "keys"), ("unpack", "grads"), ("exchange", "context")),
}
PAYLOAD = pack(Header(session=1, dim=1), [7], [[1.0]])


@pytest.fixture
def good(coordinator):
    """A good argument for each parameter: by its type and name, or else by its name."""
    with contextlib.ExitStack() as stack:
        peers = stack.enter_context(listen(fresh_url("shm")))
        c.table_defaults(1, 0, byref(options := c.options("table")))
        stack.callback(c.table_destroy, table := c.result(c.table_create, b"t", byref(options)))
        yield {
            "stepwire_connection* connection": stack.enter_context(
                owned(c.result(c.dial, peers.url.encode(), None, 30))
            ),
            "stepwire_listener* listener": stack.enter_context(listening("shm"))[0],
            "stepwire_coordinator* coordinator": coordinator,
            "stepwire_table* table": table,
            "const char* table": b"t",
            "const stepwire_table_options* options": byref(options),
            "stepwire_table_options* options": byref(options),
            "const stepwire_header* header": np.frombuffer(PAYLOAD, np.uint64, 7),
            "size_t size": len(PAYLOAD),
            "options": None,
            "payload": np.frombuffer(PAYLOAD + bytes(4), np.uint64).copy(),
            "url": fresh_url("shm").encode(),
            "apply": c.Apply(lambda *_: 0),
            "capacity": 128,
            **dict.fromkeys(["name", "cause"], b"t"),
            **dict.fromkeys(["count", "session", "dim"], 1),
            **dict.fromkeys(
                ["seconds", "step", "optimizer", "initial", "replace", "learning_rate"], 0
            ),
        }


def call(function, good, **changed):
    """Anything else that a function points at is zeros."""
    arguments = [
        changed[name]
        if name in changed
        else good.get(f"{kind} {name}", good.get(name, np.zeros(16, np.uint64)))
        for kind, name in c.FUNCTIONS[function][:-1]
    ]
    c.__getattr__(function)(*arguments)


def test_the_header_has_all_these_functions():
    assert len(FALLIBLE) == 26
    assert len(c.FUNCTIONS) == c.HEADER.count("(", c.HEADER.index("stepwire_status_name")) - 2


@pytest.mark.parametrize("function", FALLIBLE)
def test_each_pointer_that_is_null_and_each_number_that_is_impossible(function, good):
    wrong = [(name, None) for kind, name in c.FUNCTIONS[function][:-1] if "*" in kind]
    wrong = [each for each in wrong if (function, each[0]) not in MAY_BE_NULL]
    wrong += [("seconds", -1), ("seconds", np.nan), ("count", 2**63), ("session", 0), ("dim", 0)]
    wrong += [("learning_rate", -1), ("learning_rate", np.inf)]
    for name, value in wrong:
        if name in [each for _, each in c.FUNCTIONS[function]]:
            with raises("bad_argument", "NULL" if value is None else "."):
                call(function, good, **{name: value})


@pytest.mark.parametrize("function", FALLIBLE)
def test_with_no_argument_at_all_and_no_room_for_the_message(function):
    nothing = [None if "*" in kind else 0 for kind, _ in c.FUNCTIONS[function]]
    wanted = "TRUNCATED" if function == "check" else "BAD_ARGUMENT"
    assert getattr(c.library, f"stepwire_{function}")(*nothing) == c.CONSTANTS[wanted]


def test_the_functions_that_cannot_fail_take_null():
    assert (c.listener_url(None), c.listener_fd(None)) == (None, -1)
    c.listener_close(None), c.connection_close(None, np.nan)
    c.coordinator_destroy(None), c.table_destroy(None)


def test_buffers_that_cannot_be(good):
    connection = good["stepwire_connection* connection"]
    for buffers, code in [
        ([(0, 1)], "bad_argument"),
        ([(8, 2**63)], "bad_argument"),
        ([(8, 2**62)] * 4, "limit_exceeded"),
    ]:
        with raises(code):
            c.__getattr__("send")(connection, np.array(buffers, np.uintp), len(buffers), 0)
    with raises("bad_argument", "keys must start on a boundary of 8"):
        call("table_pull", good, keys=np.zeros(4, np.uint32)[1:])


def test_options_from_other_releases():
    for size in (0, 15, 2**40):
        with raises("bad_argument", "set it to their sizeof"):
            c.result(c.coordinator_create, np.array([size, 0], np.uint64))
    c.coordinator_destroy(c.result(c.coordinator_create, np.array([24, 0, 0], np.uint64)))
    with raises("unsupported", "upgrade the library"):
        c.result(c.coordinator_create, np.array([24, 0, 1], np.uint64))
    with raises("bad_argument", "message_bytes must be"), listening("shm", message_bytes=2**32):
        pass


@pytest.mark.parametrize("shift", range(3))
def test_a_long_message_is_cut_between_characters(shift):
    error = ctypes.create_string_buffer(b"!" * 1100)
    assert c.listen(("x" * shift + "语" * 999).encode(), None, byref(ctypes.c_void_p()), error)
    assert 1020 < len(error.value) < 1024
    assert error.value.decode().endswith("语")
    assert error.raw[1024:1100] == b"!" * 76
