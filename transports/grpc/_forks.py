"""gRPC in a forked child: its threads are gone, and its sockets are still open."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Callable
from typing import Any

from stepwire import StepwireError

_AS_IT_IS = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
_user_pid: int | None = None


def claim_grpc() -> None:
    """Refuses a child whose parent had started gRPC, where a call could hang or crash."""
    global _user_pid
    _user_pid = _user_pid or os.getpid()
    if _user_pid != os.getpid():
        raise StepwireError(
            "forked",
            "gRPC cannot be used in a child that was forked after its parent had used it; start "
            "the child with the 'spawn' or 'forkserver' method, or use tcp://",
        )


def _plain(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def disown_sockets(end_of: Callable[[socket.socket], Any], host: str, port: int) -> None:
    """Lets go of the TCP sockets with that address at one end, which gRPC gives no way to reach.

    Otherwise the child would keep a dead parent's connection or port open.
    Each descriptor becomes /dev/null, because gRPC still takes the number for its own.
    """
    wanted = _plain(host)
    with open(os.devnull) as null:
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if not os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                    continue
                # The flag only keeps Python from changing the mode, which the parent shares.
                with socket.socket(type=_AS_IT_IS, fileno=os.dup(fd)) as found:
                    if found.family not in (socket.AF_INET, socket.AF_INET6):
                        continue
                    if found.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
                        continue
                    found_host, found_port = end_of(found)[:2]
                if found_port == port and (wanted.is_unspecified or _plain(found_host) == wanted):
                    os.dup2(null.fileno(), fd, inheritable=False)
