"""Listening and dialling over TCP."""

import contextlib
import ipaddress
import socket
import time
from typing import Any

from stepwire.transports._socket_stream import SocketStream
from stepwire.transports._sockets import SocketListener, cannot_listen
from stepwire.transports._urls import split_url

# A peer whose machine has gone sends no reset. These notice it in about half a minute.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}
# Keepalive does not run while data is unacknowledged. A server always reads, so a client can
# give up on such a connection and dial again.
_UNACKNOWLEDGED_MS_MAX = 30_000
# To a socket, a timeout of 0 means not to wait at all.
_ATTEMPT_SECONDS_MIN = 0.01


def _tune_for_loopback(connected: socket.socket) -> None:
    """With no network in between, pacing only delays."""
    # Linux always allows reno, but a sandbox that emulates it may not, and only speed is at stake.
    with contextlib.suppress(OSError):
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def _stream(connected: socket.socket) -> SocketStream:
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connected.setsockopt(socket.IPPROTO_TCP, option, value)
    if ipaddress.ip_address(connected.getpeername()[0]).is_loopback:
        _tune_for_loopback(connected)
    return SocketStream(connected)


def _connect(family: socket.AddressFamily, address: Any, seconds: float) -> SocketStream:
    connected = socket.socket(family)
    try:
        connected.settimeout(max(seconds, _ATTEMPT_SECONDS_MIN))
        connected.connect(address)
        # Dialling a free port of this machine again and again can connect a socket to itself.
        if connected.getsockname() == connected.getpeername():
            raise ConnectionRefusedError("nothing listens there")
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS_MAX)
        return _stream(connected)
    except BaseException:
        connected.close()
        raise


class TcpEndpoint:
    def __init__(self, url: str) -> None:
        form = "tcp://HOST:PORT, with a port up to 65535 and an IPv6 address in brackets"
        parts, _ = split_url(url, form)
        try:
            host, port = parts.hostname, parts.port
            (host or "").encode("idna")  # As the resolver will, with a message that helps nobody.
        except ValueError:
            host = port = None
        if not host or port is None:
            raise ValueError(f"{url!r} should look like {form}")
        self._url, self._host, self._port = url, host, port

    def listen(self, advertise: str | None) -> SocketListener:
        try:
            family, *_, address = socket.getaddrinfo(self._host, self._port)[0]
            bound = ipaddress.ip_address(address[0])
            listening = socket.create_server(
                address,
                family=family,
                backlog=socket.SOMAXCONN,
                dualstack_ipv6=family == socket.AF_INET6 and bound.is_unspecified,
            )
        except OSError as cause:
            raise cannot_listen(self._url, cause, "choose another port (0 picks one)") from None
        host = advertise or (socket.gethostname() if bound.is_unspecified else self._host)
        host = f"[{host.strip('[]')}]" if ":" in host else host
        url = f"tcp://{host}:{listening.getsockname()[1]}"
        return SocketListener(listening, url, bound.is_loopback, _stream)

    def dial(self, seconds: float) -> SocketStream:
        if self._port == 0:
            raise ValueError(f"cannot dial {self._url!r}: take the real port from server.urls")
        deadline = time.monotonic() + seconds
        *others, last = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        # The addresses share the time, or a silent one would leave none for the next.
        for family, *_, address in others:
            with contextlib.suppress(OSError):
                return _connect(family, address, seconds / (len(others) + 1))
        return _connect(last[0], last[4], deadline - time.monotonic())
