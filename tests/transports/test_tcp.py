"""What only TCP can get wrong."""

import contextlib
import errno
import socket

import pytest

import stepwire as sw
from stepwire.transports._sockets import SocketListener


def test_a_silent_address_leaves_time_for_the_hosts_next(monkeypatch):
    with contextlib.ExitStack() as stack:
        # Once its queue is full, the kernel ignores further calls.
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        stack.enter_context(socket.create_connection(silent.getsockname()))
        with pytest.raises(TimeoutError):
            socket.create_connection(silent.getsockname(), 0.05)
        port = int(stack.enter_context(sw.Server("tcp://127.0.0.1:0")).urls[0].rpartition(":")[2])
        found = [
            (socket.AF_INET, socket.SOCK_STREAM, 0, "", address)
            for address in (silent.getsockname(), ("127.0.0.1", port))
        ]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
        assert stack.enter_context(sw.connect("tcp://localhost:1", 3)).table("t", 1).step == 0


def listener_that_fails(number):
    class Failing(socket.socket):
        def accept(self):
            raise OSError(number, "")

    return contextlib.closing(SocketListener(Failing(), "tcp://", True, None))


@pytest.mark.parametrize("number", [errno.ENETDOWN, errno.EPROTO, errno.EHOSTUNREACH])
def test_one_connections_error_is_not_the_listeners(number):
    with listener_that_fails(number) as listener:
        assert listener.accept() is None


def test_a_shortage_is_the_listeners():
    with listener_that_fails(errno.EMFILE) as listener, pytest.raises(OSError, match="24"):
        listener.accept()
