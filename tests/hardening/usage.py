"""What another process holds, and caps on it."""

import os
import re
import resource
from pathlib import Path
from typing import NamedTuple


class Holdings(NamedTuple):
    descriptors: int
    segments: int


def holdings(pid):
    maps = Path(f"/proc/{pid}/maps").read_text()
    return Holdings(len(os.listdir(f"/proc/{pid}/fd")), maps.count("/dev/shm/"))


def status(pid, field):
    """A count, or a size in bytes."""
    text = Path(f"/proc/{pid}/status").read_text()
    number, unit = re.search(rf"^{field}:\s*(\d+)( kB)?$", text, re.MULTILINE).groups()
    return int(number) << 10 if unit else int(number)


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cap(pid, more_bytes=256 << 20, more_seconds=20):
    """From now on it cannot map more than so much, and is killed if it computes for longer."""
    for limit, value in [
        (resource.RLIMIT_AS, status(pid, "VmSize") + more_bytes),
        (resource.RLIMIT_CPU, int(cpu_seconds(pid)) + more_seconds),
    ]:
        resource.prlimit(pid, limit, (value, value))


def cap_descriptors(pid, count):
    _, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (min(count, hard), hard))
