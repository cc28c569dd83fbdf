"""The HTTP listener for /metrics and /ready, which asks the loop only when it is asked itself."""

import contextlib
import hmac
import ipaddress
import logging
import os
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from stepwire.server.metrics._prometheus import StatsCollector
from stepwire.server.net._scheduler import Scheduler
from stepwire.transports._forks import close_in_children
from stepwire.transports._links import cannot_listen
from stepwire.transports.hello._accepting import warn_if_name_is_loopback
from stepwire.transports.hello._users import socket_peer_user
from stepwire.wire._stats_messages import Stats

log = logging.getLogger("stepwire")

# One more takes the place of the oldest, so that idle ones cannot shut a probe out. They must leave
# most of the descriptors that the server keeps back for its log.
_CONNECTIONS_MAX = 8
_SILENCE_SECONDS_MAX = 10
_LOOP_SECONDS_MAX = 5  # Half of the time that Prometheus gives a scrape by default.
_POLL_SECONDS = 0.1

Result = TypeVar("Result")


class MetricsServer(socketserver.ThreadingTCPServer):
    """The server listens from the start, so that it can say "not ready" during a recovery."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: str, server_token: bytes | None, insecure: bool) -> None:
        host, port = _split(address)
        self.token, self.insecure = _find_token(), insecure
        if self.token is not None and self.token == (server_token or b"").strip():
            raise ValueError(
                "STEPWIRE_METRICS_TOKEN is sent in the clear with each scrape, so it must differ "
                "from the server's token"
            )
        self.registry = CollectorRegistry()
        self.registry.register(StatsCollector(self._stats))
        ProcessCollector(registry=self.registry)
        self._served: tuple[Scheduler, Callable[[], Stats], Future[Any]] | None = None
        self._connections: dict[socket.socket, None] = {}  # Oldest first.
        self._lock = threading.Lock()
        try:
            self.address_family, *_, resolved = socket.getaddrinfo(host, port)[0]
            if not (self.token or insecure or ipaddress.ip_address(resolved[0]).is_loopback):
                raise ValueError(
                    f"other machines could read the tables' names and sizes at {address}, so it "
                    "needs a token: set STEPWIRE_METRICS_TOKEN, or say insecure=True (--insecure)"
                )
            super().__init__(resolved, _Handler)  # type: ignore[arg-type]
        except OSError as cause:
            raise cannot_listen(address, cause, "give the metrics another port") from None
        close_in_children(self.socket)
        warn_if_name_is_loopback(f"http://{address}")
        self.url = f"http://{address.rpartition(':')[0]}:{self.socket.getsockname()[1]}/metrics"
        log.info("metrics at %s", self.url)

    def watch(self, scheduler: Scheduler, stats: Callable[[], Stats], stopped: Future[Any]) -> None:
        """Call this once the server takes connections."""
        self._served = scheduler, stats, stopped

    def run(self) -> None:
        self.serve_forever(_POLL_SECONDS)

    def why_not_ready(self) -> str | None:
        if self._served is None:
            return (
                "the server is starting, recovering, or taking its first snapshot from its leader"
            )
        if self._ask(lambda: True):
            return None
        if self._served[2].done():
            return "the server has stopped; its log says why"
        return f"the server's loop has not answered for {_LOOP_SECONDS_MAX} s"

    def _stats(self) -> Stats | None:
        return self._served and self._ask(self._served[1])

    def _ask(self, question: Callable[[], Result]) -> Result | None:
        """Has the loop answer. None if it does not."""
        if self._served is None:
            return None
        (scheduler, _, stopped), answer = self._served, Future[Result]()

        def on_loop() -> None:
            if answer.set_running_or_notify_cancel():
                answer.set_result(question())

        scheduler.post(on_loop)
        done, _ = wait([answer, stopped], _LOOP_SECONDS_MAX, FIRST_COMPLETED)
        answer.cancel()
        return answer.result() if answer in done else None

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            time.sleep(_POLL_SECONDS)  # With no descriptor left, this would be called in a spin.
            raise

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            self._connections[close_in_children(request)] = None
            if len(self._connections) > _CONNECTIONS_MAX:
                self._cut(next(iter(self._connections)))
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._connections.pop(request, None)
        super().shutdown_request(request)

    def server_close(self) -> None:
        with self._lock:
            for connection in list(self._connections):
                self._cut(connection)
        super().server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        level = logging.DEBUG if isinstance(sys.exception(), OSError) else logging.ERROR
        log.log(level, "a request for metrics failed", exc_info=True)

    def _cut(self, connection: socket.socket) -> None:
        del self._connections[connection]
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


class _Handler(MetricsHandler):
    server: MetricsServer
    timeout = _SILENCE_SECONDS_MAX

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/ready":
            reason = self.server.why_not_ready()
            self._say(
                HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK, reason or "ready"
            )
        elif path != "/metrics":
            self._say(HTTPStatus.NOT_FOUND, "there are /metrics and /ready")
        elif not self._has_token():
            self._say(HTTPStatus.UNAUTHORIZED, "send STEPWIRE_METRICS_TOKEN as a bearer token")
        elif self._is_stranger():
            self._say(
                HTTPStatus.FORBIDDEN,
                "only a reader that is known to run as the server's user may have the metrics; "
                "start the server with STEPWIRE_METRICS_TOKEN and send that as a bearer token, or "
                "with insecure=True (--insecure) to admit everyone",
            )
        else:
            self.registry = self.server.registry
            super().do_GET()

    def _has_token(self) -> bool:
        given, token = self.headers.get("Authorization", "").encode("latin-1"), self.server.token
        return token is None or hmac.compare_digest(given.strip(), b"Bearer " + token)

    def _is_stranger(self) -> bool:
        if self.server.token is not None or self.server.insecure:
            return False
        return socket_peer_user(self.connection.fileno()) != os.geteuid()

    def _say(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())


def _find_token() -> bytes | None:
    """HTTP drops the white space around a header's value, such as a secret's last line feed."""
    if not (given := os.environb.get(b"STEPWIRE_METRICS_TOKEN")):
        return None
    if len(given.strip().splitlines()) != 1:
        raise ValueError("STEPWIRE_METRICS_TOKEN must be one line that is not blank")
    return given.strip()


def _split(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
        if host and port is not None and parts.netloc == address and "@" not in address:
            return host.encode("idna").decode(), port
    raise ValueError(
        "the address for metrics should look like HOST:PORT, such as 127.0.0.1:9464 or [::1]:9464, "
        f"not {address!r}"
    )
