"""The coordinator inside someone else's process: threads, callbacks and float modes."""

import contextlib
import ctypes
import gc
import platform
import threading
import time
import weakref

import numpy as np
import pytest

from stepwire.coordinator import Coordinator
from stepwire.testing._reference import assert_same_bits, batch, merge
from stepwire.wire import Header, Kind, pack
from tests.support.sites import PATIENCE, in_thread, raises

STEP_0 = pack(Header(session=1, dim=1), [7], [[1.0]])


def test_threads_that_race_and_retry_apply_each_step_once():
    applied = {"a": [], "b": []}
    coordinator = Coordinator(lambda table, *step: applied[table].append(step))

    def work(table, rank):
        for step in range(30):
            header = Header(session=1, step=step, rank=rank, world=3, dim=4, divisor=3)
            while coordinator.exchange(table, pack(header, *batch(rank, step, 4))) < step:
                time.sleep(0.0002)

    for worker in [in_thread(work, table, rank) for table in "abab" for rank in range(3)]:
        worker.result(PATIENCE)
    for steps in applied.values():
        assert [header.step for _, _, header in steps] == list(range(30))
        for keys, grads, header in steps:  # Read only now: the arrays were ours to keep.
            want = merge([batch(rank, header.step, 4) for rank in range(3)], 3)
            assert (keys.tolist(), header.rows) == (list(want), len(want))
            assert_same_bits(grads, np.array(list(want.values())))


def test_a_slow_store_holds_up_only_its_own_table():
    entered, release = threading.Event(), threading.Event()

    def apply(table, *_):
        if table == "slow":
            entered.set()
            assert release.wait(PATIENCE)

    coordinator = Coordinator(apply)
    slow = in_thread(coordinator.exchange, "slow", STEP_0)
    assert entered.wait(PATIENCE)
    query = in_thread(coordinator.exchange, "slow", pack(Header(session=1, dim=1, kind=Kind.QUERY)))
    assert coordinator.exchange("quick", STEP_0) == 0
    release.set()
    assert slow.result(PATIENCE) == query.result(PATIENCE) == 0


class UnprintableError(Exception):
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("cause", "says"),
    [(OSError("disk full"), "disk full"), (UnprintableError(), "UnprintableError")],
    ids=["plain", "unprintable"],
)
def test_a_callback_that_raises_is_never_tried_again(cause, says):
    calls = []

    def apply(*_):
        calls.append(None)
        raise cause

    coordinator = Coordinator(apply)
    with raises("apply_failed", f"step 0 .*{says}") as caught:
        coordinator.exchange("items", STEP_0)
    assert caught.value.__cause__ is cause
    with raises("session_failed", says):
        coordinator.exchange("items", STEP_0)
    assert len(calls) == 1


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_exit_from_the_callback_keeps_its_meaning(kind):
    def apply(*_):
        raise kind

    coordinator = Coordinator(apply)
    with pytest.raises(kind):
        coordinator.exchange("items", STEP_0)
    with raises("session_failed", kind.__name__):
        coordinator.exchange("items", STEP_0)


def test_a_callback_may_exchange_on_other_tables_only():
    tables = []

    def apply(table, *_):
        if table == "outer":
            with raises("unsupported", "its own table"):
                coordinator.exchange("outer", STEP_0)
            assert coordinator.exchange("inner", STEP_0) == 0
        tables.append(table)

    coordinator = Coordinator(apply)
    assert coordinator.exchange("outer", STEP_0) == 0
    assert tables == ["inner", "outer"]


def test_a_payload_is_copied():
    applied = []
    coordinator = Coordinator(lambda table, keys, grads, header: applied.append(grads.item()))
    payload = bytearray(pack(Header(session=1, dim=1, world=2), [7], [[1.0]]))
    coordinator.exchange("items", payload)
    payload[:] = bytes(len(payload))
    coordinator.exchange("items", pack(Header(session=1, dim=1, rank=1, world=2), [7], [[2.0]]))
    assert applied == [3.0]


def test_a_server_that_owns_its_coordinator_is_collected():
    class Server:
        def apply(self, *_):
            pass

    server = Server()
    server.coordinator = Coordinator(server.apply)
    server.coordinator.exchange("items", pack(Header(session=1, dim=1, world=2), [7], [[1.0]]))
    reference = weakref.ref(server)
    del server
    gc.collect()
    assert reference() is None


def test_wrong_arguments():
    with pytest.raises(TypeError, match="apply must be a function"):
        Coordinator(None)
    with pytest.raises(TypeError, match="table must be a string"):
        Coordinator(print).exchange(b"items", STEP_0)
    with raises("truncated", "0 bytes"):
        Coordinator(print).exchange("items", b"")


@contextlib.contextmanager
def flushing_to_zero():
    """As a library built with -ffast-math leaves the process."""
    libm = ctypes.CDLL("libm.so.6")
    saved, changed = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    libm.fegetenv(changed)
    word, bits = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}[platform.machine()]
    changed[word] |= bits
    libm.fesetenv(changed)
    try:
        yield
    finally:
        libm.fesetenv(saved)


def test_flush_to_zero_changes_no_bit_and_is_left_as_it_was():
    tiny = np.array([[2], [4], [10]], np.uint32).view(np.float32)  # Subnormals add as integers.
    payloads = [
        pack(Header(session=1, dim=1, rank=rank, world=2, divisor=2), keys, grads)
        for rank, (keys, grads) in enumerate([([7, 7, 8], tiny), ([], [])])
    ]
    applied = []
    coordinator = Coordinator(lambda table, keys, grads, header: applied.append(grads))
    with flushing_to_zero():
        for payload in payloads:
            coordinator.exchange("items", payload)
        assert not (tiny + tiny).view(np.uint32).any()
    assert applied[0].view(np.uint32).tolist() == [[3], [5]]
