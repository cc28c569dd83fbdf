"""Ordinary machines: an old C library, and a suite that a script has started in the background."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import stepwire as sw

OLDEST_GLIBC = (2, 28)  # RHEL 8 and manylinux_2_28.
# These exist in that release. Later ones moved or replaced them, or bring them in by a header.
HAVE_NEWER_VERSIONS = re.compile(
    r"pthread_(create|join|detach|once|kill|sigmask|setname_np|[gs]etaffinity_np|mutex_trylock)"
    r"|dl(open|sym|error)|shm_(open|unlink)|pthread_cond_clockwait|exp2?f?|log2?f?|powf?|fmodf?|[fl]?stat(64)?|__isoc23_\w+|__libc_single_threaded"
)


def test_no_module_calls_what_an_old_c_library_lacks():
    modules = list(Path(sw.__file__).parent.rglob("*.so*"))
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *modules], text=True)
    calls = re.findall(r"(\w+)@GLIBC_(\d+)\.(\d+)", listing)
    assert "memcpy" in {name for name, *_ in calls}
    newer = {name for name, *version in calls if tuple(map(int, version)) > OLDEST_GLIBC}
    assert [name for name in newer if not HAVE_NEWER_VERSIONS.fullmatch(name)] == []


def test_the_installed_suite_passes_whatever_it_inherits(tmp_path):
    def spoil():
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        os.umask(0o777)

    settings = {
        "STEPWIRE_TEST_URLS": "shm://test",
        "STEPWIRE_KERNELS": "mmx",
        "STEPWIRE_TOKEN": "x",
    }
    command = [sys.executable, "-B", "-m", "pytest", "--pyargs", "stepwire.testing", "-k", "ctrl_c"]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | settings, preexec_fn=spoil, text=True
    )
    assert " 2 passed" in output
