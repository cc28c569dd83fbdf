"""How much a connection pins, and what to say when `ulimit -l` does not allow it."""

import errno
import re
import resource
from pathlib import Path

from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

# The least is a page on every machine. The most still fits an immediate's 24 bits of credit.
RING_SIZES = [1 << power for power in range(16, 24)]
# A connection pins two, so a server under an 8 MiB `ulimit -l` has room for over a dozen clients.
RING_BYTES_DEFAULT = 256 << 10
# A bound on what a hardware driver pins for a connection's queues.
_QUEUE_BYTES_MAX = 256 << 10


def blame_memlock(cause: OSError, ring_bytes: int) -> StepwireError | None:
    """The error for a failure of verbs, if the limit accounts for it."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if cause.errno not in (errno.ENOMEM, errno.EPERM) or limit == resource.RLIM_INFINITY:
        return None
    found = re.search(rb"^VmPin:\s*(\d+) kB", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    pinned, needed = int(found[1]) << 10 if found else 0, 2 * ring_bytes
    if pinned + needed + _QUEUE_BYTES_MAX <= limit:
        return None
    smaller = f", or add ?ring_bytes={RING_SIZES[0]} to the URL" * (ring_bytes > RING_SIZES[0])
    return error(
        Code.MEMLOCK_LIMIT,
        f"an RDMA connection needs {needed:,} bytes of pinned memory, but the process has "
        f"{pinned:,} pinned already and its limit is {limit:,}; raise `ulimit -l` (docker run "
        f"--ulimit memlock=-1; systemd's LimitMEMLOCK=infinity){smaller}",
    )
