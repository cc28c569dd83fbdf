"""The defaults that a server takes from its machine and its cgroups, laid out as in Linux."""

import logging
import os
import re
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.server import _cgroups, _sizing
from stepwire.server._sizing import default_threads
from tests.support.sites import PATIENCE, fresh_url, raises

MIB = 1 << 20
V1_NONE = "9223372036854771712"
V2 = ["/ {} rw - cgroup2 cgroup2 rw,nsdelegate"]
V1 = [
    "/ {}/memory rw shared:9 - cgroup cgroup rw,memory",
    "/ {}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
]


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(memberships, mounts, files):
        tree = tmp_path / "c groups"
        for name, text in files.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(f"{text}\n")
        point = str(tree).replace(" ", "\\040")
        lines = ["22 1 8:1 / / rw - ext4  rw", *(f"30 22 0:26 {m.format(point)}" for m in mounts)]
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        (tmp_path / "cgroup").write_text(f"{memberships}\n")

    monkeypatch.setattr(_cgroups, "_PROCESS", tmp_path)
    return lay_out


LAYOUTS = {
    "no cgroups": ("", [], {}, None, None),
    "2, no limits": ("0::/", V2, {"memory.max": "max", "cpu.max": "max 100000"}, None, None),
    "2, a container": ("0::/", V2, {"memory.max": 999, "cpu.max": "150000 100000"}, 999, 1.5),
    "2, a parent's limits": (
        "0::/pod:1/app",
        V2,
        {
            "pod:1/memory.max": 500,
            "pod:1/cpu.max": "50000 100000",
            "pod:1/app/memory.max": 700,
            "pod:1/app/cpu.max": "max 100000",
            "other/memory.max": 1,
        },
        500,
        0.5,
    ),
    "2, outside its namespace": ("0::/../away", V2, {"memory.max": 999}, None, None),
    "1, no limits": (
        "4:memory:/a\n2:cpu,cpuacct:/",
        V1,
        {
            "memory/a/memory.limit_in_bytes": V1_NONE,
            "memory/a/memory.stat": f"rss 5\nhierarchical_memory_limit {V1_NONE}",
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
        },
        None,
        None,
    ),
    "1, with its own group mounted": (
        "4:memory:/docker/x\n3:cpuset:/\n2:cpu,cpuacct:/docker/x\n0::/",
        [mount.replace("/ ", "/docker/x ", 1) for mount in V1] + ["/ {}/unified rw - cgroup2 x rw"],
        {
            "memory/memory.limit_in_bytes": V1_NONE,
            "memory/memory.stat": "hierarchical_memory_limit 4096",
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
        },
        4096,
        3,
    ),
    "1": ("4:memory:/a/b", V1, {"memory/a/memory.limit_in_bytes": 8192}, 8192, None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_limits_are_found(cgroups, layout):
    *files, memory, cores = LAYOUTS[layout]
    if files[0]:
        cgroups(*files)
    assert (_cgroups.memory_limit(), _cgroups.cpu_quota()) == (memory, cores)


@pytest.mark.parametrize(("quota", "threads"), [(50, 1), (190, 1), (300, 3), (800, 4), ("max", 4)])
def test_the_threads_fit_the_quota(cgroups, monkeypatch, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    cgroups("0::/", V2, {"cpu.max": f"{quota} 100"})
    assert default_threads() == threads


@pytest.fixture
def contained(cgroups):
    """Starts a server in a container of so many MiB."""

    def start(mib, **options):
        cgroups("0::/", V2, {"memory.max": mib * MIB})
        return sw.Server(fresh_url("shm"), **options)

    return start


def step(table, start, count):
    with table.session() as session:
        session.commit(np.arange(start, start + count), np.ones((count, table.dim), np.float32))


def test_tables_and_steps_stay_within_the_container(contained, caplog):
    caplog.set_level(logging.INFO, "stepwire")
    with contained(64) as server, sw.connect(server.urls, PATIENCE) as client:
        assert client.stats()[0]["max_memory"] == 28 * MIB
        assert "max_memory is 29,360,128, for the container's 67,108,864 bytes" in caplog.text
        table = client.table("items", 256, admission=sw.MinCount(2))
        with raises("out_of_memory"):  # Its keys would fit, and its gradients do not.
            step(table, 0, 40_000)
        with raises("out_of_memory", r"max_memory is 29,360,128 \(the default"):
            for start in range(0, 60_000, 500):
                step(table, start // 1000 * 500, 500)
        stats = client.stats()[0]
        assert 27 * MIB < stats["bytes"] <= stats["bytes"] + stats["scratch_bytes"] <= 32 * MIB
        step(table, 0, 500)


def test_the_default_is_most_of_this_machine(cgroups):
    kib = int(re.search(r"MemTotal: +(\d+)", Path("/proc/meminfo").read_text())[1])
    with sw.connect("local://") as client:
        assert 0.7 < client.stats()[0]["max_memory"] / (kib << 10) < 0.85


@pytest.mark.parametrize("limit", ["max", 4096 * MIB])
def test_tables_stay_within_a_machine_that_no_container_narrows(
    cgroups, monkeypatch, limit, caplog
):
    caplog.set_level(logging.INFO, "stepwire")
    cgroups("0::/", V2, {"memory.max": limit})
    monkeypatch.setattr(_sizing, "machine_bytes", lambda: 64 * MIB)
    with sw.connect("local://") as client:
        assert "max_memory is 29,360,128, for the machine's 67,108,864 bytes" in caplog.text
        table = client.table("items", 256)
        with raises("out_of_memory", "max_memory is 29,360,128"):
            for start in range(0, 40_000, 500):
                step(table, start, 500)


def test_a_given_cap_is_kept_and_one_that_cannot_fit_is_warned_of(contained, caplog):
    for cap, warns in ((8 * MIB, False), (60 * MIB, True)):
        with contained(64, max_memory=cap) as server, sw.connect(server.urls, PATIENCE) as client:
            assert client.stats()[0]["max_memory"] == cap
        assert ("leaves no room in the container" in caplog.text) == warns


def test_the_default_keeps_no_stored_data_from_opening(contained, tmp_path):
    with (
        contained(1024, data_dir=tmp_path / "data") as server,
        sw.connect(server.urls, PATIENCE) as client,
    ):
        table = client.table("items", 256)
        step(table, 0, 118_000)  # 118 MiB, where 200 MiB give a default of 114.
        client.save(tmp_path / "saved")
        digest = table.digest()
    for mib, data_dir in ((200, None), (200, tmp_path / "data"), (64, tmp_path / "data")):
        with (
            contained(mib, data_dir=data_dir) as server,
            sw.connect(server.urls, PATIENCE) as client,
        ):
            if data_dir is None:
                client.load(tmp_path / "saved")
            table = client.table("items")
            assert client.stats()[0]["bytes"] > client.stats()[0]["max_memory"]
            assert mib == 64 or table.digest() == digest
            step(table, 0, 1000)
            with raises("out_of_memory", "max_memory"):
                step(table, 118_000, 1)
