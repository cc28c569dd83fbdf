import ctypes
import subprocess
import sysconfig
from pathlib import Path

import stepwire as sw
from tests.support.sites import fresh_url, raises


def test_a_c_store_runs_without_the_gil_and_its_failures_reach_the_client(tmp_path):
    includes = [f"-I{folder}" for folder in (sw.get_include(), sysconfig.get_path("include"))]
    source, built = Path(__file__).with_name("probe_store.c"), tmp_path / "probe.so"
    subprocess.run(
        ["cc", "-std=c99", "-shared", "-fPIC", *includes, source, "-o", built], check=True
    )
    probe = ctypes.PyDLL(built)
    probe.capsule.restype = ctypes.py_object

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
            assert table.pull([1, 2], missing="initial").ravel().tolist() == [1.5, 2.5]
        with raises("store_failed", "it gave no cause"):
            table.pull([13])
        with table.session() as session:
            assert session.commit([], []) == 7
            with raises("apply_failed", "\ufffd{511}"):
                session.commit([1], [[1.0]])
        assert table.pull([4]) == 4
    assert probe.tables_closed() == 2
