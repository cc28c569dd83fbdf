"""The memory limit and CPU quota that cgroups, of version 1 or 2, put on this process."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
# Version 1 writes "no limit" as the largest whole number of pages.
_UNLIMITED_BYTES = 2**62


def memory_limit() -> int | None:
    """In bytes."""
    limits = []
    for group in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
        # Version 1 also tells of the ancestors that a container cannot see.
        inherited = re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
        limits += map(int, inherited)
    return min((limit for limit in limits if limit < _UNLIMITED_BYTES), default=None)


def cpu_quota() -> float | None:
    """In cores."""
    quotas = []
    for group in _groups("cpu"):
        # Without a quota its place has "max" or -1, and the period is the only number.
        numbers = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(numbers) == 2:
            quotas.append(numbers[0] / numbers[1])
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of its ancestors, whose limits all apply."""
    # The paths are by controller. Version 2 has one group for all, and lists it under "".
    paths: dict[str, PurePosixPath] = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _read(_PROCESS / "mountinfo").splitlines():
        place, _, details = line.partition(" - ")
        kind, *_, options = details.split(" ")
        if kind == "cgroup" and controller in options.split(","):
            own = paths.get(controller)
        else:
            own = paths.get("") if kind == "cgroup2" else None
        # A container often has only its own part of the tree mounted, from `root` down.
        root, mount = map(_unescape, place.split(" ")[3:5])
        if own is not None and own.is_relative_to(root) and ".." not in own.parts:
            below = own.relative_to(root)
            yield from (Path(mount, each) for each in (below, *below.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _read(path: Path) -> str:
    """Empty if the file is not there, as most are not for a given version and controller."""
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
