"""Between rxe0 and rxe1, without faults."""

import contextlib
import subprocess
from pathlib import Path

import numpy as np

import stepwire as sw
from stepwire.testing._peers import sleep_on
from stepwire.testing._reference import (
    assert_rows,
    assert_same_bits,
    expected_rows,
    make_table,
    train,
)
from stepwire.transports._registry import find_endpoint
from tests.support.sites import PATIENCE, fresh_url, in_thread, until
from tests.transports.rdma.guest.fabric import (
    CONNECTION_BYTES,
    LISTEN,
    bytes_from_rxe1,
    from_rxe1,
    pinned_bytes,
)
from tests.transports.rdma.places import check_that_a_place_ends_with_its_call


def train_two_ranks(url):
    with sw.connect(url, PATIENCE) as first, sw.connect(url, PATIENCE) as second:
        table = make_table(first, dim=300)
        other = in_thread(train, second, 1, 2, 8)
        train(first, 0, 2, 8)
        other.result()
        return table.digest()


def test_the_digest_is_that_of_shm_and_tcp(fabric):
    digests = set()
    for scheme in ("shm", "tcp"):
        with sw.Server(fresh_url(scheme)) as server:
            digests.add(train_two_ranks(server.urls[0]))
    before = bytes_from_rxe1()
    assert digests == {train_two_ranks(fabric.url)}
    assert bytes_from_rxe1() - before > 2 * 8 * 40 * 300 * 4


def test_the_ranks_of_one_step_arrive_over_three_transports():
    with contextlib.ExitStack() as stack:
        server = sw.Server([fresh_url("shm"), fresh_url("tcp"), LISTEN], token="secret")
        shm, tcp, rdma = stack.enter_context(server).urls
        clients = [
            stack.enter_context(sw.connect(url, PATIENCE, token="secret"))
            for url in (shm, tcp, from_rxe1(rdma))
        ]
        table = make_table(clients[0])
        want = expected_rows(table, (3, 3, 3))
        for rank in [in_thread(train, client, at, 3, 3) for at, client in enumerate(clients)]:
            rank.result()
        assert_rows(table, want)


def test_a_client_written_from_the_protocol_with_pyverbs(fabric):
    # 600 rows of 256 bytes go round its 64 KiB rings twice, and its writes of 1,000 bytes use up
    # the receives twice.
    table = fabric.client.table("items", 64, optimizer=sw.SGD(0.01), initializer=sw.Zeros())
    program = Path(__file__).with_name("pyverbs_client.py")
    port = fabric.server.url.rpartition(":")[2]
    command = ["/usr/bin/python3", "-I", program, "192.0.2.1", port, "rxe1", "items", "600"]
    pulled = subprocess.check_output(command, timeout=PATIENCE)
    want = -0.5 * np.arange(1, 600 * 64 + 1, dtype=np.float32).reshape(600, 64)
    assert pulled == want.tobytes()
    assert table.step == 1
    assert_same_bits(table.pull(np.arange(600)), want)


def test_both_sides_write_at_once_and_neither_runs_out_of_credit():
    listener = find_endpoint(f"{LISTEN}?ring_bytes=65536").listen(None)
    with contextlib.closing(listener):
        dialling = in_thread(find_endpoint(from_rxe1(listener.url)).dial, PATIENCE)
        accepted = []
        until(lambda: accepted.append(listener.accept()) or accepted[-1])
    near = accepted[-1]
    until(lambda: near.read(1) or dialling.done())
    with contextlib.closing(near), contextlib.closing(dialling.result()) as far:
        rng = np.random.default_rng(0)
        data = rng.bytes(600_000)
        sent, received = {near: 0, far: 0}, {near: b"", far: b""}
        while min(map(len, received.values())) < len(data):
            for stream in (near, far):
                # Bursts of short writes exhaust the receives, and long ones the ring.
                size = int(rng.choice([1, 200, 257, 30_000]))
                for _ in range(rng.integers(90)):
                    sent[stream] += stream.write(data[sent[stream] : sent[stream] + size])
                received[stream] += stream.read(int(rng.choice([7, 20_000, 70_000])))
            sleep_on({stream: sent[stream] < len(data) for stream in sent}, 0.1)
        assert received[near] == received[far] == data


def test_the_card_sends_gradients_from_the_arrays_of_empty(fabric):
    before = pinned_bytes()
    with sw.connect(fabric.url, PATIENCE) as client:
        table = client.table("in place", 300, optimizer=sw.SGD(1.0), initializer=sw.Zeros())
        connected, expected = pinned_bytes(), np.zeros((2000, 300), np.float32)
        with table.session() as session:
            for rows in (100, 2000):  # The area grows, and the second step wraps the ring.
                grads = client.empty((rows, 300))
                grads[:] = np.random.default_rng(rows).random(grads.shape)
                session.commit(np.arange(rows), grads)
                expected[:rows] -= grads
        assert pinned_bytes() - connected > grads.nbytes
        np.testing.assert_array_equal(table.pull(np.arange(2000), grads), expected)
    assert pinned_bytes() == before


def test_the_card_may_write_to_an_array_only_during_its_pull(fabric):
    url = fabric.url
    rings = pinned_bytes() + 2 * CONNECTION_BYTES
    check_that_a_place_ends_with_its_call(url, lambda: pinned_bytes() > rings)
