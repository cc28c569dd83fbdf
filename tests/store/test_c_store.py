import ctypes
import subprocess
import sysconfig
from pathlib import Path

import pytest

import stepwire as sw
from tests.support.sites import fresh_url, raises

HERE = Path(__file__).parent
RELEASED = HERE.parent / "pins/store_1"  # Has the header of release 0.1.0.


def build(source, include, folder):
    includes = [f"-I{each}" for each in (include, sysconfig.get_path("include"))]
    command = ["cc", "-std=c99", "-shared", "-fPIC", *includes, HERE / source]
    subprocess.run([*command, "-o", folder / "store.so"], check=True)
    library = ctypes.PyDLL(folder / "store.so")
    library.capsule.restype = ctypes.py_object
    return library


@pytest.mark.parametrize("include", [sw.get_include(), RELEASED], ids=["today's", "released"])
def test_a_c_store_runs_without_the_gil_and_its_failures_reach_the_client(tmp_path, include):
    probe = build("probe_store.c", include, tmp_path)
    server = sw.Server(fresh_url("shm"), store=probe.capsule(), handlers={"echo": bytes})
    with server, sw.connect(server.urls) as client:
        with raises("store_failed", """table 'réfused': {"dim":1,"optimizer":{"type":"SGD","""):
            client.table("réfused", 1)
        with raises("store_failed", "clock -1"):
            client.table("backwards", 1)
        with raises("store_failed", "NUL"):
            client.table("a\0b", 1)
        table = client.table("items", 1)
        for _ in range(4):  # Each byte moves the ring to another alignment.
            client.call("echo", b"x")
            assert table.pull([1, 2]).ravel().tolist() == [1.5, 2.5]
        with raises("store_failed", "it gave no cause"):
            table.pull([13])
        with table.session() as session:
            assert session.commit([], []) == 7
            with raises("apply_failed", "\ufffd{511}"):
                session.commit([1], [[1.0]])
        assert table.pull([4], missing="zeros") == 4
        with raises("unsupported", r"has no assign\(\)"):
            table.assign([4], [[1.0]])
    assert probe.tables_closed() == 2


def test_a_c_store_of_version_2_takes_edits_and_outlives_its_server(tmp_path):
    store, url = build("durable_store.c", sw.get_include(), tmp_path).capsule(), fresh_url("shm")
    with sw.Server(url, store=store) as first, sw.connect(url) as client:
        table = client.table("itéms", 1, optimizer=sw.SGD(1))
        table.assign([1, 2, 1], [[9.0], [2.0], [1.0]])
        table.assign([2, 3], [[9.0], [3.0]], replace=False)
        table.delete([3])
        with raises("store_failed", "assign.*no such key"):
            table.assign([8], [[1.0]])
        session = table.session()
        session.commit([1], [[-10.0]])
        first.close()
        with sw.Server(url, store=store):
            assert session.commit([1], [[-100.0]]) == 1
            assert (len(table), table.pull([1, 2, 3]).ravel().tolist()) == (2, [111, 2, 0])
