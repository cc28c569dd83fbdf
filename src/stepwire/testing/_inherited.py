"""Undoes what the suite inherits from whatever started it, so that it gives one verdict anywhere.

A script that starts a job in the background leaves SIGINT ignored, for one.
"""

import os
import re
import resource
import signal

# Python itself ignores the first two. Catching the others would make a background write spin.
_LEFT_ALONE = {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTIN, signal.SIGTTOU}
_VARIABLES = re.compile(
    "STEPWIRE_(TOKEN|METRICS_TOKEN|SERVERS|JOB|KERNELS)"
    "|RANK|LOCAL_RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|TORCHELASTIC_RESTART_COUNT"
    "|PYTHON(OPTIMIZE|WARNINGS|DEVMODE|IOENCODING|UNBUFFERED|INSPECT|SAFEPATH)"
    "|COLUMNS|FORCE_COLOR"
)
_DESCRIPTORS_WANTED = 1024


def forget_inherited() -> None:
    """Call this function on the main thread, before any process is started."""
    for number in signal.valid_signals() - _LEFT_ALONE:
        if signal.getsignal(number) is signal.SIG_IGN:
            # With a handler, this process still survives as under nohup, and exec resets it.
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.umask(0o022)
    for name in filter(_VARIABLES.fullmatch, list(os.environ)):
        del os.environ[name]
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        os.environ["no_proxy"] = ",".join(filter(None, [exempt, "localhost,127.0.0.1,::1"]))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS_WANTED)), hard))
