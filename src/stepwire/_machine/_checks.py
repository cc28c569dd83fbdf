"""What the transports and the table need of this machine, and whether it has that."""

import os
import platform
import re
import resource
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from stepwire._machine._facts import (
    RDMA_CONNECTION_BYTES,
    SHM_CONNECTION_BYTES,
    survey_rdma,
    why_no_rdma,
)
from stepwire._machine._hardware import Port
from stepwire.store._native import active_kernels, supported_kernels

_SHM_CONNECTIONS_WANTED = 8  # A rank for each GPU of one machine.
_RDMA_CONNECTIONS_WANTED = 64  # A server has one for every rank of the job.
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
_CAP_IPC_LOCK = 14

Level = Literal["ok", "note", "warning", "problem"]


class Finding(NamedTuple):
    """A note is about something that this machine does not seem meant for."""

    level: Level
    subject: str
    found: str
    remedy: str = ""


def examine(needs_rdma: bool) -> list[Finding]:
    # A machine that shows a device is meant to use it.
    needs_rdma = needs_rdma or any(Path("/sys/class/infiniband").glob("*"))
    return [_shm(), _huge_pages(), _vectors(), *_rdma(needs_rdma), _memlock(needs_rdma)]


def _shm() -> Finding:
    subject, each = "/dev/shm", SHM_CONNECTION_BYTES
    remedy = (
        "Give it more room (docker run --shm-size=1g; mount -o remount,size=1g /dev/shm; in "
        "Kubernetes an emptyDir with medium: Memory), or use tcp://"
    )
    try:
        with tempfile.TemporaryFile(dir=subject) as file:
            space = os.fstatvfs(file.fileno())
    except OSError as cause:
        remedy = "Mount one that all may write (mount -t tmpfs tmpfs /dev/shm), or use tcp://"
        return Finding("problem", subject, f"it takes no file ({cause.strerror})", remedy)
    if not space.f_blocks:
        return Finding("ok", subject, "it has no size limit")
    free = space.f_bavail * space.f_frsize
    found = f"{free >> 20:,} MiB free, which is room for {_connections(free // each, 'shm')}"
    if free // each >= _SHM_CONNECTIONS_WANTED:
        return Finding("ok", subject, found)
    return Finding("warning" if free >= each else "problem", subject, found, remedy)


def _huge_pages() -> Finding:
    subject, cost = "huge pages", "so lookups in large tables are slower"
    switch = _HUGE_PAGES / "hugepages-2048kB/enabled"
    if (mode := _chosen(switch)) in (None, "inherit"):
        mode = _chosen(switch := _HUGE_PAGES / "enabled")
    if mode is None:
        remedy = "Use a kernel with CONFIG_TRANSPARENT_HUGEPAGE, and mount /sys"
        return Finding("warning", subject, f"this kernel shows none, {cost}", remedy)
    if mode == "never":
        return Finding("warning", subject, f"never, {cost}", f"As root: echo madvise > {switch}")
    if _own_status("THP_enabled") == "0":
        remedy = "Start the server from a parent that has not called prctl(PR_SET_THP_DISABLE)"
        return Finding("warning", subject, f"turned off for this process, {cost}", remedy)
    return Finding("ok", subject, mode)


def _chosen(switch: Path) -> str | None:
    """Returns the bracketed word of a file such as `always [madvise] never`."""
    try:
        return switch.read_text().partition("[")[2].partition("]")[0]
    except OSError:
        return None


def _vectors() -> Finding:
    subject, widest = "vector instructions", supported_kernels()[0]
    try:
        active = active_kernels()
    except ValueError as cause:
        return Finding("problem", subject, str(cause), "Or unset STEPWIRE_KERNELS")
    if active != widest:
        found = f"{active}, although this CPU has {widest}"
        return Finding("warning", subject, found, "Unset STEPWIRE_KERNELS")
    if active == "baseline" and platform.machine() == "x86_64":
        remedy = "If this is a virtual machine, give it the host's CPU type (qemu -cpu host)"
        return Finding("warning", subject, "no AVX2, so steps are slower", remedy)
    return Finding("ok", subject, "NEON" if active == "baseline" else active)


def _rdma(needed: bool) -> Iterator[Finding]:
    level: Level = "problem" if needed else "note"
    if cause := why_no_rdma():
        remedy = (
            "For rdma://, install it (apt install libibverbs-dev ibverbs-providers), then build "
            "stepwire again with pip install --force-reinstall --no-cache-dir"
        )
        found = f"libibverbs is missing, or was when stepwire was built ({cause})"
        yield Finding(level, "RDMA", found, remedy)
        return
    remedy = (
        "For rdma://, install the drivers (apt install ibverbs-providers), give a container "
        "/dev/infiniband, or add soft-RoCE (rdma link add rxe0 type rxe netdev eth0)"
    )
    try:
        ports, unusable = survey_rdma()
    except OSError as failure:
        yield Finding(level, "RDMA", f"the devices cannot be listed ({failure.strerror})", remedy)
        return
    if not ports and not unusable:
        yield Finding(level, "RDMA", "no device that this process can open", remedy)
    for device in unusable:
        beside_others: Level = "warning" if device.has_failed else "note"
        yield Finding(beside_others if ports else level, "RDMA", device.description, device.remedy)
    yield from judge_ports(ports)


def judge_ports(ports: Sequence[Port]) -> Iterator[Finding]:
    """A port that cannot be used is a problem only if no other can."""
    level: Level = "warning" if any(port.active and port.has_gids for port in ports) else "problem"
    for port in ports:
        if not port.active:
            remedy = "Bring its link up (see `rdma link`); InfiniBand also needs a subnet manager"
            yield Finding(level, "RDMA", port.description, remedy)
        elif not port.crosses_routers:
            remedy = (
                "It has no RoCE v2 GID that crosses a router. Give its interface an IP address "
                "(ip address add), in this network namespace"
            )
            yield Finding("warning" if port.has_gids else level, "RDMA", port.description, remedy)
        else:
            yield Finding("ok", "RDMA", port.description)


def _memlock(needed: bool) -> Finding:
    subject, (limit, _) = "ulimit -l", resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Finding("ok", subject, "unlimited")
    # In a user namespace the capability is shown, but does not lift the limit.
    capable = int(_own_status("CapEff") or "0", 16) >> _CAP_IPC_LOCK & 1
    if capable and Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]:
        return Finding("ok", subject, "it does not bind this process, which has CAP_IPC_LOCK")
    count = limit // RDMA_CONNECTION_BYTES
    found = f"{limit >> 10:,} KiB, which is room for the rings of {_connections(count, 'rdma')}"
    if count >= _RDMA_CONNECTIONS_WANTED:
        return Finding("ok", subject, found)
    remedy = (
        "For more, raise it (ulimit -l unlimited; docker run --ulimit memlock=-1; systemd's "
        "LimitMEMLOCK=infinity)"
    )
    return Finding(
        ("warning" if count else "problem") if needed else "note", subject, found, remedy
    )


def _own_status(field: str) -> str | None:
    found = re.search(rf"^{field}:\s*(\S+)", Path("/proc/self/status").read_text("latin-1"), re.M)
    return found[1] if found else None


def _connections(count: int, scheme: str) -> str:
    return f"{count:,} {scheme}:// {'connection' if count == 1 else 'connections'}"
