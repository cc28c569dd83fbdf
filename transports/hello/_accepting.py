"""Checks listeners, and runs their acceptor on a thread of its own."""

import contextlib
import ipaddress
import logging
import select
import socket
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

from stepwire.transports._forks import close_in_children
from stepwire.transports._links import Link, Listener
from stepwire.transports.hello._hello import Acceptor, require_token

log = logging.getLogger("stepwire")


def check_reach(listener: Listener, url: str, token: bytes | None, insecure: bool) -> None:
    """Refuses a listener on `url` that strangers could use, and warns of one that nobody can."""
    require_token(listener, token, insecure)
    if listener.private:
        warn_if_name_is_loopback(url)


def warn_if_name_is_loopback(url: str) -> None:
    """Debian's /etc/hosts gives the machine's own name the address 127.0.1.1."""
    try:
        parts = urlsplit(url)
        if parts.port is None or not (host := parts.hostname):
            return
        address = socket.getaddrinfo(host, parts.port)[0][4][0]
    except (ValueError, OSError):  # A plug-in's URL need not have a host and a port.
        return
    if ipaddress.ip_address(address).is_loopback and host != address and "localhost" not in host:
        log.warning(
            "%s is %s here, a loopback address, so no other machine can reach %s; to let them, "
            "listen on 0.0.0.0 or on this machine's IP address",
            host,
            address,
            f"{parts.scheme}://{parts.netloc}",
        )


class AcceptorThread:
    """Gives `admit` each link whose hello has succeeded. `count_open` counts those still open."""

    def __init__(
        self, acceptor: Acceptor, admit: Callable[[Link], object], count_open: Callable[[], int]
    ) -> None:
        self._acceptor, self._admit, self._count_open = acceptor, admit, count_open
        self._stopper, self._stopped = map(close_in_children, socket.socketpair())
        self._thread = threading.Thread(target=self._run, name="stepwire-acceptor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopper.shutdown(socket.SHUT_RDWR)
        self._stopper.close()
        if self._thread is not threading.current_thread():  # The collector can run on any thread.
            self._thread.join()

    def _run(self) -> None:
        with self._stopped, contextlib.closing(self._acceptor):
            poll = select.poll()
            poll.register(self._acceptor, select.POLLIN)
            poll.register(self._stopped, select.POLLIN)
            while self._stopped.fileno() not in dict(poll.poll()):
                if (link := self._acceptor.accept(self._count_open())) is not None:
                    self._admit(link)
