"""Server(store=...). tests/examples runs a whole store in each language."""

import contextlib
import ctypes
import gc
import weakref

import numpy as np
import pytest

import stepwire as sw
from tests.support.sites import fresh_url, raises


class Diary:
    """Writes down its calls, and raises in the one that it is told to."""

    def __init__(self):
        self.calls, self.fails, self.rows = [], None, None

    def note(self, *call):
        if call[0] == self.fails:
            raise OSError("the disk is on fire")
        self.calls.append(call)

    def open(self, name, dim, settings):
        self.note("open", name, dim, settings["optimizer"])
        return 40

    def pull(self, name, keys, initial):
        self.note("pull", name, keys.tolist(), initial)
        return np.stack([keys, keys], axis=1).astype(float) if self.rows is None else self.rows

    def apply(self, name, keys, grads, step, lr):
        self.note("apply", name, keys.tolist(), grads.tolist(), step, lr)

    def close(self, name):
        self.note("close", name)

    # A store may have had methods of these names before the interface did.
    assign = delete = count_rows = list_tables = note


@pytest.fixture(params=["shm", "tcp"])
def served(request):
    store = Diary()
    with (
        sw.Server(fresh_url(request.param), store=store) as server,
        sw.connect(server.urls) as client,
    ):
        yield store, server, client


def test_a_store_gets_each_step_once_from_its_own_clock(served):
    store, server, client = served
    table = client.table("items", 2, optimizer=sw.SGD(0.5))
    assert client.table("items").step == 40
    with table.session(0, 2) as first, table.session(1, 2) as second:
        assert first.pull([5, 6]).tolist() == [[5, 5], [6, 6]]
        second.submit([3, 9], [[1.0, 1.0], [2.0, 2.0]])
        first.commit([9], [[4.0, 6.0]])
        first.submit([], [], lr=0.25)
        second.commit([], [], lr=0.25)
    table.pull([7])
    table.pull([8], missing="zeros")
    server.close()
    assert store.calls == [
        ("open", "items", 2, {"type": "SGD", "lr": 0.5}),
        ("pull", "items", [5, 6], True),
        ("apply", "items", [9, 3], [[3, 4], [0.5, 0.5]], 40, 0.5),
        ("apply", "items", [], [], 41, 0.25),
        ("pull", "items", [7], True),
        ("pull", "items", [8], False),
        ("close", "items"),
    ]


def test_a_store_that_raises_fails_its_session_and_leaves_the_server_up(served):
    store, _, client = served
    store.fails = "open"
    with raises("store_failed", "open.. failed on table 'items': OSError.'the disk is on fire"):
        client.table("items", 2)
    store.fails = "apply"
    table = client.table("items", 2)
    pending = table.session(0, 2).submit([1], [[1.0, 1.0]])
    with raises("apply_failed", "step 40 .*the disk is on fire"):
        table.session(1, 2).commit([], [])
    with raises("apply_failed", "the disk is on fire"):
        pending.wait()
    store.fails = "pull"
    pending = table.session(0, 2).submit([], [])
    with raises("store_failed", "the disk is on fire"):
        table.session(1, 2).pull([1])
    with raises("session_failed", "the disk is on fire"):
        pending.wait()
    store.fails, store.rows = None, np.ones((1, 3))
    with raises("store_failed", r"shape \(1, 2\), not \(1, 3\)"):
        table.pull([1])
    store.fails = "close"
    assert table.session().commit([1], [[1.0, 1.0]]) == 40


def test_other_operations_are_unsupported(served):
    table = served[2].table("items", 2)
    for operation in (
        table.digest,
        table.__len__,
        lambda: list(table.batches()),
        lambda: table.delete([1]),
        lambda: table.assign([1], [[1.0, 1.0]]),
    ):
        with raises("unsupported", "plug-in store"):
            operation()


def test_a_closed_server_lets_go_of_its_store():
    store = Diary()
    with sw.Server(fresh_url("shm"), store=store) as server, sw.connect(server.urls) as client:
        client.table("items", 2).session().commit([1], [[1.0, 1.0]])
    store = weakref.ref(store)
    gc.collect()
    assert store() is None


def test_what_is_not_a_store_is_refused():
    def capsule(words):
        make = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        return make(("PyCapsule_New", ctypes.pythonapi))(words, b"stepwire.store", None)

    newer, unfilled = (ctypes.c_uint64 * 6)(3), (ctypes.c_uint64 * 6)(1)
    for failure, says, options in [
        (TypeError, r"has no open\(\)", {"store": {}}),
        (ValueError, "built for version 3", {"store": capsule(newer)}),
        (ValueError, "must set all", {"store": capsule(unfilled)}),
        (ValueError, "max_memory", {"store": Diary(), "max_memory": 1 << 30}),
    ]:
        with (
            pytest.raises(failure, match=says),
            contextlib.closing(sw.Server("shm://x", **options)),
        ):
            pass
