"""The server's side: each call becomes a stream for accept()."""

import collections
import ipaddress
import os
import re
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any
from urllib.parse import unquote

import grpc

from stepwire.transports import Listener, Stream, tcp_peer_user
from stepwire.transports.grpc._address import Address, join
from stepwire.transports.grpc._bridge import Bridge
from stepwire.transports.grpc._forks import disown_sockets
from stepwire.transports.grpc._service import LINGER_SECONDS, METHOD, OPTIONS, SERVICE
from stepwire.transports.grpc._tls import server_credentials

_OPTIONS = [
    *OPTIONS,
    # By default a second server would share a busy port, and get half of its clients.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # A stranger that never starts a call never reaches the server's own deadline for the hello.
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 10_000),
]


class _DaemonThreads(Executor):
    """Python joins a thread pool before `atexit` closes the server, so it would wait for ever."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as failure:
                future.set_exception(failure)

        threading.Thread(target=run, name="stepwire-grpc", daemon=True).start()
        return future


class _Accepted(Bridge):
    def __init__(
        self, messages: Iterator[bytes], call: grpc.ServicerContext, bound: tuple[str, int]
    ) -> None:
        super().__init__()
        self._call, self._bound, self._peer = call, bound, call.peer()
        if not call.add_callback(self.end):
            self.end()
        _DaemonThreads().submit(self.deliver, messages)

    def peer_user(self) -> int | None:
        # gRPC names a peer as in ipv4:127.0.0.1:5000 or ipv6:%5B::1%5D:5000.
        if not (found := re.fullmatch(r"ipv[46]:\[?(.+?)]?:(\d+)", unquote(self._peer))):
            return None
        user = tcp_peer_user(self._bound, (found[1], int(found[2])))
        # If the connection has ended meanwhile, another user's may have the same two ends.
        return user if self._call.is_active() else None

    def close(self) -> None:
        super().close()
        if not self.ended.is_set():
            _DaemonThreads().submit(self._linger)

    def _linger(self) -> None:
        # A client that reads nothing would hold the call open.
        if not self.ended.wait(LINGER_SECONDS):
            self._call.cancel()


def _resolve(address: Address) -> str:
    """Returns the IP address to listen on, once tried: gRPC does not say why a bind failed."""
    family, *_, found = socket.getaddrinfo(address.host, address.port)[0]
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(found)
    return str(found[0])


class GrpcListener(Listener):
    def __init__(self, address: Address, advertise: str | None) -> None:
        credentials = server_credentials(address) if address.secure else None
        ip = _resolve(address)
        methods = {METHOD: grpc.stream_stream_rpc_method_handler(self._connect)}
        self._server = grpc.server(
            _DaemonThreads(),
            [grpc.method_handlers_generic_handler(SERVICE, methods)],
            options=_OPTIONS,
            maximum_concurrent_rpcs=address.connections,
        )
        try:
            if credentials:
                port = self._server.add_secure_port(join(ip, address.port), credentials)
            else:
                port = self._server.add_insecure_port(join(ip, address.port))
        except RuntimeError as cause:
            raise OSError(str(cause)) from None
        self._bound = ip, port
        bound = ipaddress.ip_address(ip)
        host = advertise or (socket.gethostname() if bound.is_unspecified else address.host)
        self.url, self.private = address.for_clients(host, port), bound.is_loopback
        self._waiting: collections.deque[_Accepted] = collections.deque()
        self._lock, self._closed = threading.Lock(), False
        # The descriptor counts the streams that are waiting.
        self._bell = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._server.start()

    def _connect(self, messages: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        with self._lock:
            if self._closed:
                return
            stream = _Accepted(messages, call, self._bound)
            self._waiting.append(stream)
            os.eventfd_write(self._bell, 1)
        yield b""  # An empty message tells the client that it is connected.
        yield from stream.outgoing()

    def fileno(self) -> int:
        return self._bell

    def accept(self) -> Stream | None:
        with self._lock:
            if not self._waiting:
                return None
            os.eventfd_read(self._bell)
            return self._waiting.popleft()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.close(self._bell)
        while self._waiting:
            self._waiting.popleft().close()
        self._server.stop(LINGER_SECONDS).wait()

    def abandon(self) -> None:
        os.close(self._bell)
        for stream in self._waiting:
            stream.abandon()
        disown_sockets(socket.socket.getsockname, *self._bound)
