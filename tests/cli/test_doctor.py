"""`stepwire doctor`, on machines that namespaces and limits have made ill."""

import ctypes
import os
import platform
import re
import sys

import pytest

import stepwire as sw
from stepwire._machine._checks import judge_ports
from stepwire._machine._facts import why_no_rdma
from stepwire._machine._hardware import Port
from tests.support.commands import WITHOUT_LIBIBVERBS, run
from tests.support.sites import fresh_url

THP = "/sys/kernel/mm/transparent_hugepage"
NO_DEVICES = "mount -t tmpfs none /sys/class; "
PR_SET_THP_DISABLE = 41


def findings(text):
    """Each subject's level, and all that is said of it."""
    found = re.findall(r"^(\w+) +(.+?): (.*(?:\n .*)?)", text, re.M)
    return {subject: (level, said) for level, subject, said in found}


def doctor(under, *urls, status, **options):
    result = run("doctor", *urls, under=under, **options)
    assert (result.returncode, result.stderr) == (status, ""), result.stdout
    return findings(result.stdout)


def says(finding, level, *words):
    assert finding[0] == level, finding
    assert all(each in finding[1] for each in words), finding


def shm(options):
    return f"mount -t tmpfs -o {options} none /dev/shm; "


def huge_pages(modes):
    return f"mount -t tmpfs none /sys/kernel; mkdir -p {THP}; echo '{modes}' > {THP}/enabled; "


def test_a_containers_defaults_are_enough_without_rdma(private):
    script = shm("size=64m") + huge_pages("always [madvise] never") + NO_DEVICES + "ulimit -l 64"
    found = doctor(private(script), status=0)
    says(found["/dev/shm"], "ok", "64 MiB free", "15 shm://")
    says(found["huge pages"], "ok", "madvise")
    says(found["RDMA"], "note", "ibverbs-providers")
    says(found["ulimit -l"], "note", "64 KiB", "0 rdma://")


def test_each_problem_comes_with_its_remedy(private):
    script = shm("size=1m") + huge_pages("always madvise [never]") + NO_DEVICES
    script += "mkdir -p /sys/class/infiniband/mlx5_0; ulimit -l 64; export STEPWIRE_KERNELS=mmx"
    found = doctor(private(script), status=1)
    says(found["/dev/shm"], "problem", "1 MiB free", "--shm-size")
    says(found["huge pages"], "warning", f"echo madvise > {THP}/enabled")
    says(found["vector instructions"], "problem", "'mmx'", "unset STEPWIRE_KERNELS")
    says(found["RDMA"], "problem", "libibverbs-dev" if why_no_rdma() else "/dev/infiniband")
    says(found["ulimit -l"], "problem", "memlock=-1")


def test_warnings_leave_the_status_alone(private):
    script = shm("size=16m") + huge_pages("[always] madvise never") + NO_DEVICES
    script += "export STEPWIRE_KERNELS=baseline"
    libc = ctypes.CDLL(None)
    found = doctor(
        private(script), status=0, preexec_fn=lambda: libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    )
    says(found["/dev/shm"], "warning", "3 shm://")
    says(found["huge pages"], "warning", "PR_SET_THP_DISABLE")
    says(found["vector instructions"], "warning" if platform.machine() == "x86_64" else "ok")


@pytest.mark.heavy
@pytest.mark.parametrize("blocks_short", [0, 1])
def test_it_agrees_with_a_real_connection_on_what_is_too_small(private, blocks_short):
    size = (4 << 20) + (64 << 10) - blocks_short * os.sysconf("SC_PAGE_SIZE")
    connect = f"{sys.executable} -c 'import stepwire; stepwire.connect(\"local://\").close()'"
    result = run("doctor", under=private(shm(f"size={size}") + connect + " || true"))
    assert ("[shm_full]" in result.stderr) == blocks_short
    says(findings(result.stdout)["/dev/shm"], "problem" if blocks_short else "warning")


def test_with_no_libibverbs_no_huge_pages_and_a_read_only_shm(private):
    script = shm("ro") + "mount -t tmpfs none /sys/kernel; ulimit -l 1024"
    url = "rdma://127.0.0.1:1"
    found = doctor([*private(script), WITHOUT_LIBIBVERBS], url, status=1)
    says(found["/dev/shm"], "problem", "Read-only", "mount -t tmpfs")
    says(found["huge pages"], "warning", "CONFIG_TRANSPARENT_HUGEPAGE")
    says(found["RDMA"], "problem", "libibverbs-dev")
    says(found["ulimit -l"], "warning", "2 rdma://")
    says(found[url], "problem", "[transport_unavailable]")


def test_each_url_is_tried(stepwire):
    stepwire.client.table("items", 1)
    up, down = stepwire.tcp_urls.split(",")[1], fresh_url("shm")
    with sw.Server(fresh_url("shm"), token="secret") as locked:
        status, out, _ = stepwire.run(["doctor", up, down, *locked.urls, "ps:7070", "--timeout=1"])
    found = findings(out)
    assert status == 1
    says(found[up], "ok", "shard 1 of 2, 1 table")
    says(found[down], "problem", "stepwire serve")
    says(found[locked.urls[0]], "problem", "STEPWIRE_TOKEN")
    says(found["ps:7070"], "problem", "tcp://HOST:PORT")


ROUTABLE, LINK_LOCAL = Port("", True, True, True), Port("", True, True, False)
DOWN, WITHOUT_GIDS = Port("", False, True, True), Port("", True, False, False)


@pytest.mark.parametrize(
    ("ports", "levels"),
    [
        ([ROUTABLE, LINK_LOCAL], "ok warning"),
        ([ROUTABLE, DOWN, WITHOUT_GIDS], "ok warning warning"),
        ([DOWN, WITHOUT_GIDS], "problem problem"),
    ],
)
def test_ports_and_their_gids(ports, levels):
    found = list(judge_ports(ports))
    assert [each.level for each in found] == levels.split()
    assert all(bool(each.remedy) == (each.level != "ok") for each in found)
