"""Each distinct key travels once, in float32 or bfloat16, with the protocol's bits."""

import contextlib
import gc
import os
import resource
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits, merge_ranks, rounded
from tests.client.shards import KEYS, grads, seat, times_out, totals
from tests.client.test_empty import shared
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises, until

LARGEST_BFLOAT16 = np.uint32(0x7F7F0000).view(np.float32)
FIRST_TO_OVERFLOW = np.uint32(0x7F7F8000).view(np.float32)


@contextlib.contextmanager
def connected(schemes, **options):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(sw.Server(fresh_url(each), **options)) for each in schemes]
        yield stack.enter_context(sw.connect([each.urls[0] for each in servers], PATIENCE))


def traffic(client):
    """The bytes that the client has sent and received, by the kernel's count for its sockets."""
    ports, total = {int(url.rpartition(":")[2]) for url in client._cluster.urls}, np.zeros(2)
    for path in filter(Path.is_socket, list(Path("/proc/self/fd").iterdir())):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as each,
        ):
            info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            if each.getpeername()[1] in ports:
                total += struct.unpack_from("<2Q", info, 120)
    return total


@pytest.mark.parametrize("wire", ["float32", "bfloat16"])
@pytest.mark.parametrize("schemes", [["shm"], ["tcp"], ["shm", "tcp", "shm"]], ids="+".join)
def test_whoever_makes_a_ranks_sums_they_have_the_reference_bits(schemes, wire):
    rng, limits = np.random.default_rng(0), sw.Limits(chunk_bytes=5000)
    with connected(schemes, threads=3, limits=limits) as client:
        table = client.table("t", 11, optimizer=sw.SGD(1.0))
        sessions, want = [table.session(rank, 3, wire=wire) for rank in range(3)], {}
        # Some batches are too short to search, and one with no repeats ends the next searches.
        for step, (count, universe) in enumerate([(4000, 900), (9, 5), (300, 2**40), (3000, 70)]):
            batches = [
                (rng.integers(universe, size=count), rng.standard_normal((count, 11), "f"))
                for _ in sessions
            ]
            for rank, (session, (keys, terms)) in enumerate(zip(sessions, batches, strict=True)):
                want = dict(zip(keys.tolist(), table.pull(keys), strict=True)) | want
                rows = rounded(np.array([want[key] for key in keys]), wire)
                assert_same_bits(session.pull(keys), rows)
                sent = session.submit(keys, shared(client, terms) if (rank + step) % 2 else terms)
            sent.wait()
            for key, mean in merge_ranks(batches, 3, wire).items():
                want[key] = want[key] - mean
            assert_same_bits(table.pull([*want]), np.array([*want.values()]))


@pytest.mark.parametrize(("wire", "row_bytes"), [("float32", 64), ("bfloat16", 32)])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_key_and_its_row_travel_once(shards, wire, row_bytes):
    keys = np.arange(30_000) % 10_000
    with connected(["tcp"] * shards) as client, client.table("t", 16).session(wire=wire) as session:
        before = traffic(client)
        session.commit(keys, session.pull(keys))
        least = 10_000 * np.array([16 + row_bytes, row_bytes])
        np.testing.assert_allclose(traffic(client) - before, least, rtol=0.02)


def test_keys_that_change_between_a_pull_and_its_step_are_split_anew(shards):
    table, keys = shards.table(), np.arange(3000) % 30
    with seat(table, 0, 1) as session:
        session.pull(keys)
        keys[-1] = 0
        session.commit(keys, np.full((3000, 2), -1, np.float32))
    assert table.pull([0, 1, 29])[:, 0].tolist() == [101, 100, 99]


def test_a_packed_step_that_is_not_finite_names_its_table_and_key_and_loses_nothing(shards):
    client, keys, terms = shards.connect(), np.arange(3000) % 30 - 5, np.ones((3000, 2), "f")
    with client.session([shards.table(client, name) for name in "ab"]) as session:
        terms[1000, 1], terms[1030, 1] = np.inf, -np.inf
        with raises("not_finite", "table 'b': rank 0's gradient for key 5 has inf"):
            session.commit({"a": (KEYS, grads(1)), "b": (keys, terms)})
        terms[1000, 1] = terms[1030, 1] = 3e38
        with pytest.raises(sw.SessionFailed, match="key 5 add up"):
            session.commit({"a": (KEYS, grads(1)), "b": (keys, terms)})
    assert (client.table("a").step, totals(client.table("a"))) == (0, {0})


def test_bfloat16_rounds_to_nearest_even_and_leaves_the_table_and_dense_parameters_alone(client):
    values = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-23, 2**-134, 3 * 2**-134, 0])
    values[-1] = np.nextafter(FIRST_TO_OVERFLOW, np.float32(0))
    want = np.float32([1, 1 + 2**-6, 1 + 2**-7, 0, 2**-132, LARGEST_BFLOAT16])
    table, dense = (
        client.table("t", 3, optimizer=sw.SGD(1)),
        client.dense("d", values, optimizer=sw.SGD(1)),
    )
    table.assign([1, 2, 3, 4], np.append(values, [0] * 6).reshape(4, 3))
    with client.session([table, dense], wire="bfloat16") as session:
        pulled = session.pull({"t": [1, 2], "d": None})
        assert_same_bits(pulled["t"].ravel(), want)
        assert_same_bits(pulled["d"], values)
        session.commit({"t": ([3, 4], -values.reshape(2, 3)), "d": values})
    assert_same_bits(table.pull([1, 2, 3, 4]).ravel(), np.append(values, want))
    assert not dense.pull().any()


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async(), sw.HalfAsync(1)], ids=repr)
def test_a_gradient_or_sum_that_rounds_to_infinity_is_refused_and_the_session_goes_on(client, mode):
    with client.table("t", 1).session(mode=mode, wire="bfloat16") as session:
        for terms in ([FIRST_TO_OVERFLOW, 0], [FIRST_TO_OVERFLOW / 2] * 2):
            with raises("not_finite", "key 7 add up to 3.39.*bfloat16 cannot hold"):
                session.commit([7, 7], np.float32(terms)[:, None])
        assert session.commit([7], [[LARGEST_BFLOAT16]]) == 0


def test_a_row_that_rounds_to_infinity_is_not_finite(client):
    (table := client.table("t", 1)).assign([7], [[-FIRST_TO_OVERFLOW]])
    with (
        table.session(wire="bfloat16") as session,
        raises("not_finite", "table 't' has.*use wire='float32'"),
    ):
        session.pull([7])


def test_the_ranks_must_agree_on_a_wire_that_there_is(client):
    table = client.table("t", 1)
    with pytest.raises(ValueError, match="'float32' or 'bfloat16', not 'float16'"):
        table.session(wire="float16")
    first = table.session(0, 2, wire="bfloat16")
    with raises("config_mismatch", "wire='bfloat16'"):
        table.session(1, 2)
    assert first.step == 0


def test_a_pulls_array_is_an_ordinary_one_whose_memory_is_used_again(client):
    table = client.table("t", 64, initializer=sw.Constant(2))
    assert len({table.pull(np.arange(5000 + n)).ctypes.data for n in range(9)}) == 1
    rows, other = table.pull(np.arange(5000)), table.pull(np.arange(5000), missing="zeros")
    rows.resize(400_000, refcheck=False)
    assert (rows.flags.owndata, rows.sum(), other.any()) == (True, 640_000, False)


@pytest.mark.parametrize("shards", [1, 2])
def test_the_buffers_of_calls_that_are_given_up_are_used_again(shards):
    keys, before = np.arange(4000) % 2000, areas_bytes()
    with connected(["shm"] * shards) as client:
        table = client.table("t", 64, initializer=sw.Constant(1))
        for _ in range(20):
            with contextlib.suppress(KeyError), table.session(0, 2) as session:
                session.prefetch(keys).cancel()
                session.submit(keys, rows := session.pull(keys))
                raise KeyError
            del session
            gc.collect(1)  # A session and its last step refer to each other.
        assert (rows == 1).all()
        assert areas_bytes() - before < 3 * rows.nbytes


def areas_bytes():
    links = [each for each in list(Path("/proc/self/fd").iterdir()) if each.exists()]
    return sum(e.stat().st_blocks * 512 for e in links if "stepwire-arrays" in os.readlink(e))


def test_a_packed_step_that_a_close_gives_up_keeps_its_sums():
    with ServerProcess(fresh_url("shm")) as server, sw.connect(server.url, PATIENCE) as other:
        client, keys = sw.connect(server.url, PATIENCE), np.arange(4000) % 2000
        table = client.table("t", 8, optimizer=sw.SGD(1.0), initializer=sw.Zeros())
        session = table.session()
        session.commit(keys, session.pull(keys))
        with server.frozen():
            session.submit(keys, np.ones((4000, 8), "f"))
            with times_out(session):
                client.close()
        until(lambda: other.table("t").step == 2)
        assert (other.table("t").pull(keys) == -2).all()


def test_a_server_with_a_limited_address_space_maps_no_area():
    with ServerProcess(fresh_url("shm")) as server, sw.connect(server.url, PATIENCE) as client:
        resource.prlimit(server.pid, resource.RLIMIT_AS, (1 << 40, 1 << 40))
        with client.table("t", 8).session() as session:
            for _ in range(3):
                session.commit(np.arange(2000), np.ones((2000, 8), "f"))
        assert (client.table("t").step, client.stats()[0]["bytes_in_place"]) == (3, 0)


def test_a_finalizer_may_make_arrays_in_the_midst_of_a_pull():
    program = """
import gc, numpy as np, stepwire as sw
table, keys, made = sw.connect("local://").table("t", 64), np.arange(1000), []
gc.callbacks.append(lambda *_: made.append(np.zeros(3)))
gc.set_threshold(1)
for _ in range(20):
    table.pull(keys)
print(np.any(made))
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"
