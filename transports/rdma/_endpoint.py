"""Listening and dialling. This module loads without libibverbs, so that it can say what to do."""

import contextlib
import ipaddress
import os
import socket

from stepwire.transports._sockets import SocketListener
from stepwire.transports._stream import Stream
from stepwire.transports._urls import split_url
from stepwire.transports.rdma._gids import Overrides, choose_gid
from stepwire.transports.rdma._memlock import RING_BYTES_DEFAULT, RING_SIZES
from stepwire.transports.rpc._endpoint import TcpEndpoint
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

try:
    from stepwire.transports.rdma._devices import list_ports
    from stepwire.transports.rdma._setup import SetUp

    _missing = None
except ImportError as cause:
    _missing = str(cause)

_FORM = "rdma://HOST:PORT, with a port up to 65535 and an IPv6 address in brackets"


def _number(url: str, options: dict[str, str], name: str, low: int) -> int | None:
    if name not in options:
        return None
    if options[name] not in map(str, range(low, 256)):
        raise ValueError(f"{name} in {url!r} must be a number from {low} to 255")
    return int(options[name])


def _require_verbs() -> None:
    if _missing:
        raise error(
            Code.TRANSPORT_UNAVAILABLE,
            f"rdma:// needs libibverbs, both to build and to run ({_missing}). Install it (apt "
            "install libibverbs-dev ibverbs-providers, or dnf install rdma-core-devel), then build "
            "stepwire again with pip install --force-reinstall --no-cache-dir; or use tcp://",
        )


class RdmaEndpoint:
    """The host and port are those of the TCP connection that sets each queue pair up."""

    def __init__(self, url: str) -> None:
        parts, options = split_url(url, _FORM, ["device", "port", "gid_index", "ring_bytes"])
        try:
            self._tcp = TcpEndpoint(f"tcp://{parts.netloc}")
        except ValueError:
            raise ValueError(f"{url!r} should look like {_FORM}") from None
        ring_bytes = options.get("ring_bytes", str(RING_BYTES_DEFAULT))
        if ring_bytes not in map(str, RING_SIZES):
            raise ValueError(
                f"ring_bytes in {url!r} must be a power of two from {RING_SIZES[0]} to "
                f"{RING_SIZES[-1]}"
            )
        self._url, self._tcp_port, self._ring_bytes = url, parts.port, int(ring_bytes)
        self._wanted = Overrides(
            options.get("device"),
            _number(url, options, "port", 1),
            _number(url, options, "gid_index", 0),
        )

    def listen(self, advertise: str | None) -> SocketListener:
        _require_verbs()
        tcp = self._tcp.listen(advertise)
        try:
            host = tcp.listening.getsockname()[0]
            self._check_hardware(None if ipaddress.ip_address(host).is_unspecified else host)
        except BaseException:
            tcp.close()
            raise
        # The other options name this machine's hardware, and mean nothing to a client.
        url = tcp.url.replace("tcp", "rdma", 1)
        if self._ring_bytes != RING_BYTES_DEFAULT:
            url += f"?ring_bytes={self._ring_bytes}"
        return SocketListener(
            tcp.listening, url, tcp.private, lambda new: self._set_up(tcp.wrap(new)).as_server()
        )

    def dial(self, seconds: float) -> Stream:
        if self._tcp_port == 0:
            raise ValueError(f"cannot dial {self._url!r}: take the real port from server.urls")
        _require_verbs()
        try:
            lifeline = self._tcp.dial(seconds)
        except OSError:
            self._check_hardware(None)  # Without it, there is no point in waiting for a server.
            raise
        return self._set_up(lifeline).as_client(seconds)

    def _check_hardware(self, host: str | None) -> None:
        """Raises if the URL can never work here. A port that is down may yet come up."""
        with contextlib.suppress(OSError):
            choose_gid(list_ports(), host, self._wanted)

    def _set_up(self, lifeline: Stream) -> "SetUp":
        with socket.socket(fileno=os.dup(lifeline.fd)) as same:
            host = same.getsockname()[0]
        return SetUp(lifeline, host, self._wanted, self._ring_bytes)
