"""How many threads and how much memory a server takes, where its operator has not said."""

import logging
import os
from dataclasses import dataclass

from stepwire.server import _cgroups

log = logging.getLogger("stepwire")

# Memory, not arithmetic, bounds a step, and trainers often share the machine.
_THREADS_DEFAULT_MAX = 4
# With a 32nd of the memory, this is left for Python, replies, page tables and sockets.
_UNCOUNTED_BYTES = 64 << 20


def default_threads() -> int:
    threads = min(len(os.sched_getaffinity(0)), _THREADS_DEFAULT_MAX)
    if (quota := _cgroups.cpu_quota()) is not None and quota < threads:
        # Rounded down, since a thread that spins on part of a core gets them all throttled.
        threads = max(int(quota), 1)
        log.info("threads is %d, for the container's quota of %g cores", threads, quota)
    return threads


@dataclass(frozen=True)
class MemoryLimits:
    tables: int | None = None
    total: int | None = None
    """The total is for the tables and the scratch together."""
    is_default: bool = False

    def total_after_recovery(self, table_bytes: int) -> int | None:
        """Recovered tables may be larger than the default, and their steps still need scratch."""
        if self.total is None or table_bytes <= (self.tables or 0):
            return self.total
        return max(self.total, table_bytes + self.total // 8)


def machine_bytes() -> int:
    """Swap is left out, since steps on rows that have to be paged in would crawl."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limits(max_memory: int | None, has_native_tables: bool) -> MemoryLimits:
    memory, owner = machine_bytes(), "machine"
    if (container := _cgroups.memory_limit()) is not None and container < memory:
        memory, owner = container, "container"
    total = max(memory - memory // 32 - _UNCOUNTED_BYTES, memory // 2)
    whole = f"the {owner}'s {memory:,} bytes"
    if max_memory is not None and max_memory > total:
        log.warning(
            "max_memory is %s, which leaves no room in %s; unless there is swap, the kernel will "
            "kill the server before its tables are full",
            f"{max_memory:,}",
            whole,
        )
        return MemoryLimits(max_memory)
    if max_memory is not None or not has_native_tables:
        return MemoryLimits(max_memory, total)
    tables = total - total // 8
    log.info("max_memory is %s, for %s", f"{tables:,}", whole)
    return MemoryLimits(tables, total, is_default=True)
