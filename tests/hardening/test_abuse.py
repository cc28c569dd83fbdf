"""Whatever one peer does to the server's process, a job on it trains to the right digest."""

import contextlib
import mmap
import os
import resource
import socket
import struct
import time
from urllib.parse import urlsplit

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._peers import (
    FRAME,
    RawPeer,
    directory,
    frame,
    hello_body,
    proof_body,
    pull_frame,
)
from stepwire.wire._codes import Op
from tests.hardening.job import Job
from tests.hardening.usage import cap, cap_descriptors, cpu_seconds, holdings, status
from tests.support.sites import PATIENCE, Site, raises, until

RING_BYTES = CONTROL_BYTES = 1 << 16


@contextlib.contextmanager
def training(site, *flags):
    server = site.serve(*flags)
    job = Job(site.client)
    site.callback(job.stop)
    for rank in range(2):
        job.start(rank, site.url)
    job.goes_on()
    cap(server.pid, 1 << 30)
    before = holdings(server.pid)
    yield job
    until(lambda: holdings(server.pid) == before)
    job.finish()


def small(url):
    return url + f"?ring_bytes={RING_BYTES}" * url.startswith("shm")


def connect_bare(url):
    """A socket to the listener, with nothing sent."""
    parts = urlsplit(url)
    if parts.scheme != "shm":
        return socket.create_connection((parts.hostname, parts.port), PATIENCE)
    bare = socket.socket(socket.AF_UNIX)
    bare.connect(f"\0stepwire/{os.geteuid()}/{parts.netloc}")
    bare.settimeout(PATIENCE)
    return bare


def wait_for_the_end(bare):
    with contextlib.suppress(ConnectionError):
        while bare.recv(1 << 16):
            pass


def test_junk_half_frames_and_peers_that_never_read(remote):
    limits = ["stall_seconds=1", "hello_seconds=3", "backlog_bytes=1000000"]
    rng = np.random.default_rng(0)
    with training(remote, *[f"--limit={each}" for each in limits]) as job:
        table = job.table._remote.ids[0]
        pull = pull_frame(table, bytes(8 * 10_000))
        with contextlib.ExitStack() as stack:

            def peer_that_wrote(data, hello=True):
                peer = stack.enter_context(contextlib.closing(RawPeer(small(remote.url), hello)))
                with contextlib.suppress(OSError):
                    peer.write(data)
                return peer

            bare = stack.enter_context(connect_bare(remote.url))
            bare.sendall(rng.bytes(1000))
            peers = [peer_that_wrote(rng.bytes(50_000), hello) for hello in [False, True] * 10]
            peers += [peer_that_wrote(pull[:end]) for end in (1, 31, 32, 33, len(pull) - 1)]
            peers.append(peer_that_wrote(FRAME.pack(200 << 20, Op.STEP, 0, 1, table, 1)))
            # Long replies, then a great many short ones. Reading would let these two go on.
            wide = remote.client.table("wide", 1024)._remote.ids[0]
            peer_that_wrote(pull_frame(wide, bytes(8 * 50_000)))
            peer_that_wrote(pull_frame(12345, b"") * 100_000)
            job.goes_on()
            wait_for_the_end(bare)
            for peer in peers:
                peer.wait_for_the_end()
            peers_still_open = stack.pop_all()
        remote.push(peers_still_open)  # So it is the server that lets go of them.


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_serve_takes_all_the_descriptors_that_it_may(many_descriptors, shm):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    assert resource.prlimit(shm.server.pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_a_thousand_idle_connections(many_descriptors, remote):
    count = 1000
    with training(remote, "--limit=stall_seconds=1") as job, contextlib.ExitStack() as stack:
        pid, table = remote.server.pid, job.table._remote.ids[0]
        memory = status(pid, "RssAnon")
        # Past that many, the segments would not fit in a container's /dev/shm.
        room = os.statvfs("/dev/shm")
        if remote.scheme == "shm":
            count = min(count, room.f_bavail * room.f_frsize // (6 * RING_BYTES))
        idle = [
            stack.enter_context(contextlib.closing(RawPeer(small(remote.url))))
            for _ in range(count)
        ]
        job.goes_on()
        assert status(pid, "RssAnon") - memory < count * (16 << 10)
        assert all(peer.ask(Op.PULL, directory(table, bytes(8)))[0] == 0 for peer in idle)


def test_a_thousand_strangers_keep_no_client_out(many_descriptors, remote):
    with training(remote, "--limit=hello_seconds=1000") as job, contextlib.ExitStack() as stack:
        before = holdings(remote.server.pid).descriptors
        strangers = [stack.enter_context(connect_bare(remote.url)) for _ in range(1000)]
        for stranger in strangers[: -sw.Limits().hellos]:
            wait_for_the_end(stranger)
        until(lambda: holdings(remote.server.pid).descriptors == before + sw.Limits().hellos)
        job.start(1, remote.url)
        job.goes_on()


def test_clients_cannot_take_the_last_descriptors(remote, tmp_path):
    with training(remote, f"--data-dir={tmp_path}") as job, contextlib.ExitStack() as stack:
        cap_descriptors(remote.server.pid, 100)
        clients = []
        with raises("limit_exceeded", r"ulimit -n\) is 100"):
            while len(clients) < 100:
                clients.append(stack.enter_context(sw.connect(small(remote.url), PATIENCE)))
        assert len(clients) > 50
        remote.client.checkpoint("while full")
        job.goes_on()


def test_strangers_cannot_either(remote):
    with training(remote, "--limit=hello_seconds=1000") as job, contextlib.ExitStack() as stack:
        cap_descriptors(remote.server.pid, 100)
        for _ in range(200):
            stack.enter_context(connect_bare(remote.url))
        job.start(1, remote.url)
        job.goes_on()


def test_with_no_descriptor_at_all_the_server_idles_and_recovers(remote, capfd):
    with training(remote) as job:
        pid = remote.server.pid
        cap_descriptors(pid, 3)
        with connect_bare(remote.url):
            job.goes_on()
            with raises("unreachable"):
                sw.connect(remote.url, timeout=0.1)
            job.stop()
            busy, since = cpu_seconds(pid), time.monotonic()
            time.sleep(1)
            # A loop without a pause would have all the core that the machine can spare.
            assert cpu_seconds(pid) - busy < 0.1 * (time.monotonic() - since)
        cap_descriptors(pid, 1024)
        for rank in range(2):
            job.start(rank, remote.url)
    assert 1 <= capfd.readouterr().err.count("check ulimit -n") <= 6


HELLO_REPLIES_BYTES = (32 + 44) + (32 + 56)


class SharedPeer(contextlib.ExitStack):
    """A shm:// client from docs/internals/protocol.md, with its hands on the segment."""

    WRITTEN, CONSUMED, READER_ASLEEP, WRITER_ASLEEP, SERVERS = 0, 128, 256, 384, 512

    def __init__(self, url):
        super().__init__()
        self.socket = self.enter_context(connect_bare(url))
        self.fd = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
        self.callback(os.close, self.fd)
        os.ftruncate(self.fd, CONTROL_BYTES + 2 * RING_BYTES)
        self.memory = self.enter_context(mmap.mmap(self.fd, 0))
        self.written = 0
        socket.send_fds(self.socket, [b"\0"], [self.fd])
        self.send(frame(Op.HELLO, hello_body()) + frame(Op.PROOF, proof_body()))
        until(lambda: self.get(self.SERVERS + self.WRITTEN) == HELLO_REPLIES_BYTES)

    def get(self, offset):
        return struct.unpack_from("<Q", self.memory, offset)[0]

    def put(self, offset, value):
        struct.pack_into("<Q", self.memory, offset, value % 2**64)

    def ring(self):
        with contextlib.suppress(OSError):
            self.socket.send(b"\0", socket.MSG_NOSIGNAL)

    def send(self, data):
        start = CONTROL_BYTES + self.written
        self.memory[start : start + len(data)] = data
        self.written += len(data)
        self.put(self.WRITTEN, self.written)
        self.ring()


@pytest.fixture
def shm():
    with Site("shm") as site:
        yield site


def long_pull(site):
    """Its reply fills the server's ring, and keeps the server writing there."""
    return pull_frame(site.client.table("wide", 256)._remote.ids[0], bytes(8000), initial=True)


def test_a_peer_that_scribbles_over_its_cursors_and_lengths(shm):
    rng = np.random.default_rng(0)
    with training(shm, "--limit=stall_seconds=1") as job:
        pull = long_pull(shm)
        for cursor in (SharedPeer.WRITTEN, SharedPeer.SERVERS + SharedPeer.CONSUMED):
            for value in (-1, 2**63, 2**32, 4 * RING_BYTES):
                with SharedPeer(shm.url) as peer:
                    peer.send(pull)
                    peer.put(cursor, value)
                    peer.ring()
                    wait_for_the_end(peer.socket)
        # Cursors that could be true, over frames whose lengths change while they are read.
        for _ in range(20):
            with SharedPeer(shm.url) as peer:
                for _ in range(5):
                    length = CONTROL_BYTES + peer.written
                    peer.send(pull)
                    for value in rng.integers(1 << 14, size=50).tolist():
                        struct.pack_into("<I", peer.memory, length, value)
                for _ in range(200):
                    peer.put(128 * int(rng.integers(8)), int(rng.integers(2 * RING_BYTES)))
                    peer.ring()
                peer.memory[:] = rng.bytes(len(peer.memory))
                peer.ring()
                wait_for_the_end(peer.socket)
        job.goes_on()


@pytest.mark.parametrize("size", [0, CONTROL_BYTES + RING_BYTES])
def test_a_peer_that_shrinks_its_segment(shm, size):
    with training(shm) as job:
        pull = long_pull(shm)
        for _ in range(3):
            with SharedPeer(shm.url) as peer:
                os.ftruncate(peer.fd, size)
                if size:
                    peer.send(pull)
                peer.ring()
                wait_for_the_end(peer.socket)
        job.goes_on()
