"""Ctrl-C ends a connection's waits, whichever thread gets the signal."""

import contextlib
import math
from pathlib import Path

import pytest

import stepwire as sw
from stepwire.testing.test_messages import connected
from tests.support.ctrl_c import assert_ctrl_c_ends
from tests.support.sites import PATIENCE, REMOTE, in_thread, raises, until

RECEIVE_BUFFER_BYTES = int(Path("/proc/sys/net/ipv4/tcp_rmem").read_text().split()[1])


@pytest.mark.parametrize(
    ("transport", "size"),
    [("shm", 30 << 20), ("tcp", 30 << 20), ("tcp", 8 * RECEIVE_BUFFER_BYTES)],
    ids=["shm", "tcp", "left in the kernel"],
)
def test_a_close_whose_peer_reads_nothing(transport, size):
    with connected(transport) as (near, far):
        with contextlib.suppress(sw.StepTimeout):
            near.send(bytes(size), 0.01)
        assert_ctrl_c_ends(near.close, math.inf)
        with raises("closed"):
            near.send(b"")
        far.close(0)


@pytest.mark.parametrize("transport", REMOTE)
def test_a_close_outlasts_its_slices_for_a_late_reader(transport):
    with connected(transport) as (near, far):
        with contextlib.suppress(sw.StepTimeout):
            near.send(message := bytes(30 << 20), 0.01)
        closing = in_thread(near.close, math.inf)
        with pytest.raises(TimeoutError):
            closing.result(0.3)
        assert far.receive() == message
        closing.result(PATIENCE)


def test_a_receive_behind_another_threads():
    with connected("shm") as (near, far):
        has_begun = []
        first = in_thread(lambda: has_begun.append(True) or near.receive(math.inf))
        until(lambda: has_begun)
        assert_ctrl_c_ends(near.receive, math.inf)
        far.send(b"one")
        assert first.result() == b"one"
