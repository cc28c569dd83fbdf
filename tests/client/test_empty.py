"""The arrays of `client.empty`, which a server on shared memory uses where they lie."""

import gc
import os
import random
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.client.rpc._call import call_with_bytes
from stepwire.wire._codes import Op
from tests.client.shards import times_out
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises

KEYS = np.arange(2000)


def in_place(client):
    return client.stats()[0]["bytes_in_place"]


def shared(client, values):
    """The server has the area from the first request on that could have used it."""
    array = client.empty(np.shape(values))
    client.table("first", 2048).pull([0, 1], client.empty((2, 2048)))
    client.stats()
    array[:] = values
    return array


def filled(client, name="t", dim=8, **settings):
    table = client.table(name, dim, **settings)
    table.assign(KEYS, rows := np.arange(len(KEYS) * dim, dtype=np.float32).reshape(-1, dim))
    return table, rows


@pytest.mark.parametrize(
    ("dim", "optimizer"),
    [
        (16, sw.SGD(0.1)),
        (5, sw.RowwiseAdagrad(0.1, weight_decay=0.1)),
        (8, sw.Adam(1e10, eps=2e-38)),  # Its steps are rehearsed.
        (1025, sw.GroupAdagrad(0.1, l21=0.1)),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_steps_have_the_bits_of_plain_ones_and_leave_their_arrays_alone(
    dim, optimizer, threads, data
):
    rng, count, digests = np.random.default_rng(0), 100_000 // dim, []
    batches = [(rng.zipf(1.2, count), rng.standard_normal((count, dim), "f")) for _ in range(4)]
    for uses_area, data_dir in ((False, None), (True, None), (True, data)):
        url = fresh_url("shm")
        with (
            sw.Server(url, threads=threads if uses_area else 1, data_dir=data_dir),
            sw.connect(url, PATIENCE) as client,
        ):
            table, before = client.table("t", dim, optimizer=optimizer), 0
            with table.session(0, 2) as ours, table.session(1, 2) as theirs:
                for keys, plain in batches:
                    out, grads = (
                        shared(client, plain) if uses_area else plain.copy() for _ in "12"
                    )
                    before, expected = in_place(client), table.pull(keys, missing="initial")
                    np.testing.assert_array_equal(ours.pull(keys, out), expected)
                    sent = ours.submit(keys, grads)
                    assert not uses_area or in_place(client) - before == 2 * plain.nbytes
                    theirs.commit(keys[::-1], plain)
                    sent.wait()
                    np.testing.assert_array_equal(grads, plain)
            digests.append(table.digest())
    with sw.Server(url, data_dir=data), sw.connect(url) as client:
        assert set(digests) == {client.table("t").digest()}


def test_every_kind_of_pull_and_a_step_on_several_tables(client):
    (a, rows_a), (b, rows_b) = filled(client, "a"), filled(client, "b", 3, optimizer=sw.SGD(1.0))
    out = {"a": shared(client, rows_a * 0), "b": shared(client, rows_b * 0)}
    before, keys = in_place(client), {"b": KEYS, "a": KEYS[::-1]}
    assert not a.pull(KEYS + 5000, out["a"], missing="zeros").any()
    assert a.pull(KEYS + 5000, out["a"]).all()
    np.testing.assert_array_equal(client.pull(keys, out)["a"], rows_a[::-1])
    with client.session([a, b]) as session:
        session.commit({"a": ([], np.empty((0, 8))), "b": (KEYS, out["b"])})
        assert not session.prefetch(keys, out).wait()["b"].any()
    assert in_place(client) - before == 4 * rows_a.nbytes + 3 * rows_b.nbytes


@pytest.mark.parametrize("urls", [["tcp"], ["shm", "shm"]])
def test_elsewhere_it_is_a_plain_array(urls):
    servers = [sw.Server(fresh_url(each)) for each in urls]
    with servers[0], servers[-1], sw.connect([each.urls[0] for each in servers]) as client:
        assert client.empty((2, 3)).flags.owndata


def test_shapes_are_as_numpys(client):
    for shape in (3, (), [2, 0], (np.int64(2), 5)):
        array = client.empty(shape)
        assert (type(array), array.dtype, array.shape) == (np.ndarray, "f", np.empty(shape).shape)
    with pytest.raises(ValueError, match="negative"):
        client.empty((2, -1))
    with pytest.raises(TypeError):
        client.empty(2.5)


def test_an_array_outlives_a_restart_and_its_client(data):
    with ServerProcess(url := fresh_url("shm"), f"--data-dir={data}"):
        client = sw.connect(url, PATIENCE)
        table, rows = filled(client)
        out = shared(client, rows * 0)[:, :]
    with ServerProcess(url, f"--data-dir={data}"):
        for _ in range(3):
            table.pull(KEYS, out)
        assert in_place(client) >= out.nbytes
        client.close()
    del client, table
    gc.collect()
    np.testing.assert_array_equal(out, rows)


def test_a_stalled_server_cannot_touch_an_array_after_its_timeout():
    with ServerProcess(fresh_url("shm")) as server, sw.connect(server.url, 0.3) as client:
        table, rows = filled(client, dim=3)
        # The two halves share a page, so giving one up takes some of the other along.
        late, awaited = np.split(shared(client, np.zeros((4000, 3))), 2)
        with table.session(timeout=PATIENCE) as session:
            with server.frozen():
                pending = session.prefetch(KEYS, awaited)
                with pytest.raises(sw.StepTimeout):
                    table.pull(KEYS, late)
                late[:] = -1
            np.testing.assert_array_equal(pending.wait(), rows)
        assert (late == -1).all()
        np.testing.assert_array_equal(table.pull(KEYS, late), rows)


def test_a_step_that_was_given_up_keeps_the_gradients_that_it_was_sent_with():
    with ServerProcess(fresh_url("shm")) as server, sw.connect(server.url, PATIENCE) as other:
        client = sw.connect(server.url, PATIENCE)
        table, rows = filled(client, optimizer=sw.SGD(1.0))
        grads, session = shared(client, rows), table.session()
        with server.frozen():
            session.submit(KEYS, grads)
            with times_out(session):
                client.close()
            grads[:] = 7
        while not other.table("t").step:
            pass
        assert not other.table("t").pull(KEYS).any()


@pytest.mark.parametrize("optimizer", [sw.SGD(1e30), sw.Adagrad(0.1), sw.RowwiseAdagrad(0.1)])
@pytest.mark.parametrize("is_logged", [False, True])
def test_scribbling_spoils_no_row_and_the_log_has_what_was_applied(optimizer, is_logged, data):
    url, done, applied = fresh_url("shm"), threading.Event(), 0
    with sw.Server(url, data_dir=data if is_logged else None), sw.connect(url) as client:
        table = client.table("t", 16, optimizer=optimizer)
        grads = shared(client, np.ones((20_000, 16)))
        ours, theirs = table.session(0, 2), table.session(1, 2)

        def scribble():
            while not done.is_set():
                grads[100:] = random.choice([np.nan, np.inf, 3e38, 1])

        for _ in range(20):
            grads[:], keys = 1, np.maximum(np.arange(20_000), 50)
            done.clear()
            ours.submit(keys, grads)
            (thread := threading.Thread(target=scribble)).start()
            applied = theirs.commit([], np.empty((0, 16))) + 1
            done.set()
            thread.join()
        assert applied == 20
        assert np.isfinite(table.pull(keys)).all()
        digest = table.digest()
    if is_logged:
        with sw.Server(url, data_dir=data), sw.connect(url) as client:
            assert client.table("t").digest() == digest


def test_a_sum_that_scribbling_has_spoilt_refuses_the_step(client):
    table = client.table("t", 16)
    grads, ours = shared(client, np.ones((1000, 16))), table.session(0, 2)
    pending = ours.submit(np.zeros(1000, int), grads)
    grads[5] = np.nan
    with raises("not_finite"):
        table.session(1, 2).commit([], np.empty((0, 16)))
    with raises("not_finite"):
        pending.wait()
    assert not len(table)


def test_random_places_are_served_or_refused(client):
    table, rng = filled(client)[0], random.Random(0)
    shared(client, np.zeros(1))
    edges, seen = [0, 1, 4, 2**34 - 64, 2**34 - 60, 2**34, 2**63, 2**64 - 32], set()
    for _ in range(300):
        place, spare = rng.choice(edges), rng.choice([0, 0, 0, 1, -1])
        head = struct.pack("<QQIf2Q", 2**63 + 1, table._remote.ids[0], 2, 0, 1, 2)
        body = head + struct.pack("<3Q", place, 0, 0)[: 16 + 8 * spare]
        call = call_with_bytes(Op.PULL, [body])
        client._cluster.wait(call, float("inf"))
        assert call.status(0) == (3 if spare or place not in (0, 4, 2**34 - 64) else 0)
        seen.add(call.status(0))
    assert seen == {0, 3}


def test_freed_memory_is_used_again_or_given_back_but_not_by_a_child(client):
    def resident():
        return int(Path("/proc/self/status").read_text().split("RssShmem:")[1].split()[0]) << 10

    addresses = {client.empty(1000 + n).ctypes.data for n in range(20)}
    assert len(addresses) == 1
    array, before = shared(client, np.ones(1, "f")), resident()
    large = client.empty(80 << 20)
    large[:] = 1
    if not (child := os.fork()):
        del large
        os._exit(0)
    os.waitpid(child, 0)
    assert large[-1] == 1
    assert resident() - before >= large.nbytes
    del large
    assert resident() - before < 1 << 20
    assert array[0] == 1


def test_with_no_room_it_is_a_plain_array_with_one_warning():
    program = """
import resource, stepwire as sw
client = sw.connect("local://")
resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))
print([client.empty(5).flags.owndata for _ in range(2)])
"""
    command = [sys.executable, "-W", "always::UserWarning", "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.stdout, ended.stderr.count("no room in shared memory")) == ("[True, True]\n", 1)
