"""Pinned memory, and everything else that a connection holds."""

import contextlib
import gc
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import make_table
from tests.support.sites import PATIENCE, processes, raises, until
from tests.transports.rdma.guest.fabric import (
    CONNECTION_BYTES,
    LISTEN,
    from_rxe1,
    limit_memlock,
    pinned_bytes,
    verbs_objects,
)


def connect_under_a_limit(_, url):
    limit_memlock(CONNECTION_BYTES + (256 << 10))
    says = r"needs 524,288 bytes.* 524,288 pinned already .*limit is 786,432.*ulimit -l.*ring_bytes"
    with raises("memlock_limit", says) as caught:
        sw.connect(url, PATIENCE)
    assert "on the server" not in str(caught.value)
    with sw.connect(f"{url}&ring_bytes=65536", PATIENCE) as client:
        assert make_table(client).step == 0


def test_a_low_limit_in_the_client(fabric):
    fabric.spawn(connect_under_a_limit, fabric.url).result()


def serve_under_a_limit(limit, urls):
    limit_memlock(limit)
    with sw.Server(LISTEN, insecure=True) as server:
        urls.put(from_rxe1(server.urls[0]))
        signal.pause()


@pytest.mark.parametrize(("limit", "clients"), [(8 << 20, 16), (64 << 10, 0), (0, 0)])
def test_a_server_takes_clients_up_to_its_limit_then_tells_them_why_not(limit, clients):
    with contextlib.ExitStack() as stack:
        urls = processes.SimpleQueue()
        server = processes.Process(target=serve_under_a_limit, args=(limit, urls))
        server.start()
        stack.callback(server.join)
        stack.callback(server.kill)
        url = urls.get()
        connected = [stack.enter_context(sw.connect(url, PATIENCE)) for _ in range(clients)]
        says = f"on the server, .*needs 524,288 bytes.*limit is {limit:,}; raise `ulimit -l`"
        with raises("memlock_limit", says):
            sw.connect(url, PATIENCE)
        assert pinned_bytes(server.pid) == limit // CONNECTION_BYTES * CONNECTION_BYTES
        assert all(make_table(client).step == 0 for client in connected)


def test_the_smaller_ring_is_used(fabric):
    fabric.serve(url=f"{LISTEN}?ring_bytes=1048576")
    address = fabric.server.url.partition("?")[0]
    for ring_bytes, pinned in [(65536, 128 << 10), (8 << 20, 2 << 20)]:
        with sw.connect(from_rxe1(f"{address}?ring_bytes={ring_bytes}"), PATIENCE):
            assert pinned_bytes(fabric.server.pid) == pinned
        until(lambda: pinned_bytes(fabric.server.pid) == 0)


def held_by(pid):
    maps = Path(f"/proc/{pid}/maps").read_text()
    listed = [len(os.listdir(f"/proc/{pid}/{name}")) for name in ("fd", "task")]
    return *listed, maps.count("/dev/zero"), maps.count("uverbs"), pinned_bytes(pid)


def test_200_connections_leak_nothing(fabric):
    def held():
        return np.array([*held_by(fabric.server.pid), *held_by("self"), *verbs_objects()])

    table = make_table(fabric.client)
    gc.collect()
    before = held()
    # They are kept, so that it is close() that frees and not the collector.
    clients = []
    for _ in range(200):
        with sw.connect(fabric.url, PATIENCE) as client:
            clients.append(client)
            assert client.table("items").dim == table.dim
    until(lambda: (held() <= before).all())


def test_connections_share_one_context_on_each_device(fabric):
    def contexts_and_queue_pairs():
        counts = np.reshape(verbs_objects(), (2, -1))
        return counts[:, 0].tolist(), counts[:, 3].tolist()

    assert make_table(fabric.client).step == 0
    contexts, queue_pairs = contexts_and_queue_pairs()
    for _ in range(3):
        fabric.enter_context(sw.connect(fabric.url, PATIENCE))
    assert contexts_and_queue_pairs() == (contexts, [count + 3 for count in queue_pairs])
