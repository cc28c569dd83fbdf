"""A bad network and bad peers, between rxe0 and rxe1."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._peers import RawPeer, pull_frame
from stepwire.testing._reference import (
    assert_rows,
    assert_same_bits,
    batch,
    expected_rows,
    make_table,
    train,
)
from tests.support.sites import PATIENCE, in_thread, processes, raises, until
from tests.transports.rdma.guest.fabric import CONNECTION_BYTES, bytes_from_rxe1, pinned_bytes, run


def test_loss_and_delay(fabric):
    for link in ("roce0", "roce1"):
        run(f"tc qdisc add dev {link} root netem loss 5% delay 20ms")
        fabric.callback(run, f"tc qdisc del dev {link} root")
    table = make_table(fabric.client)
    want = expected_rows(table, (5,))
    train(fabric.client, 0, 1, 5)
    assert_rows(table, want)
    wide = make_table(fabric.client, 1024, "wide", initializer=sw.Zeros())
    keys, grads = np.arange(200), batch(0, 0, 1024, rows=200)[1]
    with wide.session() as session:
        session.commit(keys, grads, lr=1)
        assert_same_bits(session.pull(keys), -grads)
    # Of over 500 packets, so none being lost has a chance of 1 in 10^11.
    assert sum(queue["drops"] for queue in json.loads(run("tc -s -j qdisc show"))) > 0


def test_a_link_that_goes_down_and_comes_back(fabric, caplog):
    table = make_table(fabric.client)
    want = expected_rows(table, (3,))
    train(fabric.client, 0, 1, 1)
    with table.session() as session:
        keys, noise = batch(0, 1, 5)
        grads = session.pull(keys) + noise
        run("ip link set roce1 down")
        try:
            pending = session.submit(keys, grads)
            until(lambda: "rxe1 port 1 (down)" in failure_of(pending))
        finally:
            run("ip link set roce1 up")
        assert pending.wait() == 1
    assert "RDMA rxe1: port 1 is down" in caplog.text
    assert "a connection on rxe1 ended: an RDMA request failed with status" in caplog.text
    train(fabric.client, 0, 1, 3)
    assert_rows(table, want)


def failure_of(pending):
    with pytest.raises(sw.StepTimeout) as caught:
        pending.wait(1)
    return str(caught.value)


def flood(session):
    """Sends one long step, which cannot finish without the other rank."""
    session.commit(np.arange(1_000_000), np.ones((1_000_000, 5), np.float32))


def hold_a_seat(client, busy, seated):
    session = client.table("items").session(1, 2)
    seated.set()
    flood(session) if busy else signal.pause()


@pytest.mark.parametrize("busy", [True, False], ids=["busy", "idle"])
def test_a_killed_rank_is_let_go_and_replaced(fabric, busy):
    table = make_table(fabric.client)
    want, seated, before = expected_rows(table, (2, 2)), processes.Event(), bytes_from_rxe1()
    victim = fabric.spawn(hold_a_seat, busy, seated).process
    assert seated.wait(PATIENCE)
    until(lambda: not busy or bytes_from_rxe1() - before > 1_000_000)
    assert pinned_bytes(fabric.server.pid) == 2 * CONNECTION_BYTES
    victim.kill()
    until(lambda: pinned_bytes(fabric.server.pid) == CONNECTION_BYTES)
    replacement = fabric.spawn(train, 1, 2, 2)
    train(fabric.client, 0, 2, 2)
    replacement.result()
    assert_rows(table, want)


@pytest.mark.parametrize("busy", [True, False], ids=["busy", "idle"])
def test_a_killed_server_is_noticed(fabric, busy):
    session, before = make_table(fabric.client).session(0, 2, timeout=5), bytes_from_rxe1()
    if busy:
        waiting = in_thread(flood, session)
        until(lambda: waiting.done() or bytes_from_rxe1() - before > 1_000_000)
    else:
        pending = session.submit(*batch(0, 0, 5))
        assert fabric.client.table("items").step == 0  # The step has arrived.
        waiting = in_thread(pending.wait)
    fabric.server.kill()
    with raises("unreachable", "was lost"):
        waiting.result()


def test_a_receiver_that_stops_reading_holds_up_nobody_and_loses_nothing(fabric):
    table = make_table(fabric.client)
    want = expected_rows(table, (3,))
    ids = {dim: make_table(fabric.client, dim, f"{dim}")._remote.ids[0] for dim in (1, 1024)}
    # The first one's replies use up its receives, and the second one's fill its ring.
    pulls = {fabric.enter_context(contextlib.closing(RawPeer(fabric.url))): dim for dim in ids}
    for peer, dim in pulls.items():
        peer.write(b"".join(pull_frame(ids[dim], bytes(8), n) for n in range(100, 300)))
    train(fabric.client, 0, 1, 3)
    assert_rows(table, want)
    for peer, dim in pulls.items():
        assert [peer.reply() for _ in range(200)] == [
            (n, 0, bytes(4 * dim)) for n in range(100, 300)
        ]


def fork_and_die(client, children):
    with client.table("items").session() as session:
        for step in range(2):
            keys, noise = batch(0, step, 5)
            session.submit(keys, session.pull(keys) + noise)
            if os.fork() == 0:
                try:
                    with raises("forked"):
                        session.pull(keys)
                    client.close()
                    with os.scandir("/proc/self/fd") as fds:
                        children.put((os.getpid(), [os.readlink(fd) for fd in fds]))
                    signal.pause()
                finally:
                    os._exit(1)
    os.kill(os.getpid(), signal.SIGKILL)


def test_forked_children_neither_disturb_a_connection_nor_keep_it_open(fabric):
    table = make_table(fabric.client)
    want, children = expected_rows(table, (2,)), processes.SimpleQueue()
    fabric.spawn(fork_and_die, children)
    for _ in range(2):
        pid, descriptors = children.get()
        fabric.callback(os.kill, pid, signal.SIGKILL)
        assert not [name for name in descriptors if "infiniband" in name]
    until(lambda: pinned_bytes(fabric.server.pid) == CONNECTION_BYTES)
    assert_rows(table, want)


CHEAT = """
import runpy, sys
client = runpy.run_path(sys.argv[1])
for credit, count in [("owed_bytes", 10_000), ("owed_receives", 100)]:
    rings = client["Rings"]("192.0.2.1", int(sys.argv[2]), "rxe1")
    rings.say_hello()
    setattr(rings, credit, count)
    rings.post(b"")
    assert rings.tcp.recv(1) == b""
"""


def test_a_peer_that_returns_credit_it_never_had_is_dropped(fabric):
    table, port = make_table(fabric.client), fabric.server.url.rpartition(":")[2]
    program = Path(__file__).with_name("pyverbs_client.py")
    subprocess.run(["/usr/bin/python3", "-Ic", CHEAT, program, port], check=True, timeout=PATIENCE)
    assert table.step == 0
