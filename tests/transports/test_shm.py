"""What only shared memory can get wrong."""

import contextlib
import mmap
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile

import pytest

import stepwire as sw
from stepwire.testing._reference import assert_rows, expected_rows, make_table, train
from tests.support.sites import PATIENCE, Site, unavailable
from tests.support.users import STRANGER, require_root


@pytest.fixture
def site():
    with Site("shm") as made:
        yield made


def run_with_dev_shm(size, program):
    private = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size={size} tmpfs /dev/shm"
    if subprocess.run([*private, mount]).returncode:
        unavailable("needs `unshare --user --mount`: allow user namespaces, or run as root")
    command = [*private, f'{mount} && exec "$0" -c "$1"', sys.executable, program]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("url", ["local://", "shm://small"])
def test_a_dev_shm_that_is_too_small_says_what_to_do(url):
    output = run_with_dev_shm(
        "1m",
        f"""
import os, stepwire as sw
with sw.Server("shm://small"):
    try:
        sw.connect("{url}")
    except sw.StepwireError as error:
        print(error)
    print(sw.connect("{url}?ring_bytes=65536").table("t", 1).step, os.listdir("/dev/shm"))
""",
    )
    assert "cannot reserve 4,259,840 bytes in /dev/shm" in output
    assert output.endswith("add ?ring_bytes=65536 to the URL, or use tcp:// [shm_full]\n0 []\n")


def test_eight_ranks_fit_in_a_containers_dev_shm():
    program = """
import stepwire as sw
with sw.Server("shm://eight") as server:
    print(len([sw.connect(server.urls) for _ in range(8)]))
"""
    assert run_with_dev_shm("64m", program) == "8\n"


def test_the_smallest_ring_gives_the_same_bits(site):
    with sw.connect(site.url + "?ring_bytes=65536") as client:
        table = make_table(client, dim=20_000)  # One row is larger than the ring.
        want = expected_rows(table, (2,))
        train(client, 0, 1, 2)
        assert_rows(table, want)


@pytest.mark.parametrize("size", [None, 0, 12345, 3 * 65536])
def test_a_peer_with_a_bad_segment_or_cursor_is_dropped(site, size):
    with socket.socket(socket.AF_UNIX) as peer, tempfile.TemporaryFile(dir="/dev/shm") as segment:
        segment.truncate(size or 0)
        if size == 3 * 65536:
            with mmap.mmap(segment.fileno(), size) as shared:
                struct.pack_into("<Q", shared, 0, 2**40)
        peer.settimeout(PATIENCE)
        peer.connect(f"\0stepwire/{os.geteuid()}/{site.url.removeprefix('shm://')}")
        socket.send_fds(peer, [b"\0"], [] if size is None else [segment.fileno()])
        with contextlib.suppress(ConnectionResetError):
            assert peer.recv(1) == b""
    assert make_table(site.client).step == 0


def test_another_user_is_refused(site):
    require_root()
    program = f"""
import os, socket
os.setuid({STRANGER})
peer = socket.socket(socket.AF_UNIX)
peer.connect("\\0stepwire/0/{site.serve("--limit=hello_seconds=1000").url.removeprefix("shm://")}")
print(peer.recv(1))
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=PATIENCE) == b"b''\n"


@pytest.mark.parametrize("flags", [[], ["-X", "faulthandler"]])
@pytest.mark.parametrize("cause", ["file.truncate(0); mapped[0]", "os.kill(os.getpid(), 7)"])
def test_a_bus_error_outside_the_segments_is_not_swallowed(flags, cause):
    program = f"""
import mmap, os, resource, tempfile, stepwire as sw
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
client, file = sw.connect("local://"), tempfile.TemporaryFile()
file.truncate(1)
mapped = mmap.mmap(file.fileno(), 1)
{cause}
"""
    ended = subprocess.run([sys.executable, *flags, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, "Bus error" in ended.stderr) == (-signal.SIGBUS, bool(flags))
