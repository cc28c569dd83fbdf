"""The client's side: a channel and a call for each connection."""

import socket
import threading
import time
from concurrent.futures import Future

import grpc

from stepwire import StepwireError
from stepwire.transports.grpc._address import Address, join
from stepwire.transports.grpc._bridge import Bridge
from stepwire.transports.grpc._forks import disown_sockets
from stepwire.transports.grpc._service import LINGER_SECONDS, METHOD, OPTIONS, SERVICE
from stepwire.transports.grpc._tls import check_refusal, client_credentials

_OPTIONS = [
    *OPTIONS,
    # http_proxy is usually set for the internet, and the URL names a machine of the cluster.
    ("grpc.enable_http_proxy", 0),
    # A shared subchannel would make a new dial wait out the back-off of an old failure.
    ("grpc.use_local_subchannel_pool", 1),
    # stepwire sends again by itself, so gRPC need keep no copies.
    ("grpc.enable_retries", 0),
]


class _Dialled(Bridge):
    def __init__(self, address: Address, ip: str) -> None:
        self._peer = ip, address.port
        target = f"{'ipv6' if ':' in ip else 'ipv4'}:{join(*self._peer)}"
        # The authority is the name that the certificate must list.
        options = [*_OPTIONS, ("grpc.default_authority", join(address.host, address.port))]
        if address.secure:
            self._channel = grpc.secure_channel(target, client_credentials(address), options)
        else:
            self._channel = grpc.insecure_channel(target, options)
        super().__init__()
        self.refusal: Future[str | None] = Future()
        self._call = self._channel.stream_stream(f"/{SERVICE}/{METHOD}")(self.outgoing())
        threading.Thread(target=self._receive, name="stepwire-grpc", daemon=True).start()

    def _receive(self) -> None:
        try:
            next(self._call)
        except (grpc.RpcError, StopIteration):
            self.refusal.set_result(self._call.details() or "the server ended the call")
        else:
            self.refusal.set_result(None)
            self.deliver(self._call)
        finally:
            self._channel.close()
            self.end()

    def close(self, linger_seconds: float = LINGER_SECONDS) -> None:
        """Waits for the server's end, because the process may exit next with bytes unsent."""
        super().close()
        try:
            self.ended.wait(linger_seconds)
        finally:
            self._call.cancel()
        self.ended.wait(LINGER_SECONDS)

    def abandon(self) -> None:
        super().abandon()
        disown_sockets(socket.socket.getpeername, *self._peer)


def _dial_one(address: Address, ip: str, seconds: float) -> Bridge:
    stream = _Dialled(address, ip)
    try:
        try:
            refusal = stream.refusal.result(seconds)
        except TimeoutError:
            raise TimeoutError("the server did not answer gRPC's call") from None
        if refusal is None:
            return stream
        check_refusal(address, refusal)
        if "Concurrent RPC limit" in refusal:
            raise StepwireError(
                "limit_exceeded",
                "the gRPC listener has all the clients that it takes; close those that are not in "
                "use, or raise ?connections=N in the URL that it listens on",
            )
        if "Connection refused" in refusal:
            raise ConnectionRefusedError("nothing listens there")
        raise ConnectionError(f"gRPC: {refusal}; does the server listen on {address.scheme}://?")
    except BaseException:
        stream.close(linger_seconds=0)
        raise


def dial(address: Address, seconds: float) -> Bridge:
    """Resolves the host as tcp:// does, and tries each of its addresses."""
    if address.port == 0:
        raise ValueError(f"cannot dial {address.url!r}: take the real port from server.urls")
    deadline = time.monotonic() + seconds
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    *others, last = dict.fromkeys(str(each[4][0]) for each in found)
    for ip in others:
        try:
            return _dial_one(address, ip, seconds / (len(others) + 1))
        except OSError:
            continue
    return _dial_one(address, last, deadline - time.monotonic())
