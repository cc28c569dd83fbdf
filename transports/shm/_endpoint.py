"""Finding a server on this machine, and handing it a connection's shared segment."""

import os
import re
import socket
import struct

import posix_ipc

from stepwire.transports._forks import close_in_children
from stepwire.transports._sockets import SocketListener, cannot_listen
from stepwire.transports._urls import split_url
from stepwire.transports.shm._stream import RING_SIZES, ShmStream, segment_bytes
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

# Two of these for each of 8 ranks take half of a container's 64 MB.
RING_BYTES_DEFAULT = 2 << 20
_FORM = "shm://NAME, with up to 80 letters, digits, dots, dashes and underscores in the name"


def _check_peer(connected: socket.socket) -> None:
    credentials = struct.Struct("iII")
    raw = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    _, uid, _ = credentials.unpack(raw)
    if uid != os.geteuid():
        raise PermissionError(f"the peer runs as user {uid}, and shm:// is for one user")


def _accepted(connected: socket.socket) -> ShmStream:
    _check_peer(connected)
    return ShmStream(connected)


def _create_segment(url: str, size: int) -> int:
    """A descriptor of shared memory that has no name, so that no crash can leak it."""
    fd: int = -1
    try:
        memory = posix_ipc.SharedMemory(None, posix_ipc.O_CREX, mode=0o600)
        fd = memory.fd
        memory.unlink()
        os.posix_fallocate(fd, 0, size)  # Or a full /dev/shm would be a SIGBUS later.
    except (OSError, posix_ipc.Error) as cause:
        if fd >= 0:
            os.close(fd)
        raise error(
            Code.SHM_FULL,
            f"cannot reserve {size:,} bytes in /dev/shm for {url} ({cause}); enlarge it (docker "
            f"run --shm-size), add ?ring_bytes={RING_SIZES[0]} to the URL, or use tcp://",
        ) from None
    return fd


class ShmEndpoint:
    def __init__(self, url: str) -> None:
        parts, options = split_url(url, _FORM, ["ring_bytes"])
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,80}", parts.netloc):
            raise ValueError(f"{url!r} should look like {_FORM}")
        ring_bytes = options.get("ring_bytes", str(RING_BYTES_DEFAULT))
        if ring_bytes not in map(str, RING_SIZES):
            raise ValueError(
                f"ring_bytes in {url!r} must be a power of two from {RING_SIZES[0]} to "
                f"{RING_SIZES[-1]}"
            )
        self._url, self._ring_bytes = url, int(ring_bytes)
        # An abstract address is no file, so it goes with the process.
        self._address = f"\0stepwire/{os.geteuid()}/{parts.netloc}"

    def listen(self, advertise: str | None) -> SocketListener:
        listening = socket.socket(socket.AF_UNIX)
        try:
            listening.bind(self._address)
            listening.listen(socket.SOMAXCONN)
        except OSError as cause:
            listening.close()
            raise cannot_listen(self._url, cause, "choose another name") from None
        return SocketListener(listening, self._url, True, _accepted)

    def dial(self, seconds: float) -> ShmStream:
        connected = close_in_children(socket.socket(socket.AF_UNIX))
        try:
            connected.settimeout(seconds)
            try:
                connected.connect(self._address)
            except ConnectionRefusedError:
                raise ConnectionRefusedError("this user has no such server here") from None
            _check_peer(connected)
            fd = _create_segment(self._url, segment_bytes(self._ring_bytes))
            try:
                socket.send_fds(connected, [b"\0"], [fd], socket.MSG_NOSIGNAL)
                stream = ShmStream(connected)
                stream.map(fd, is_server=False)
            finally:
                os.close(fd)
        except BaseException:
            connected.close()
            raise
        return stream
