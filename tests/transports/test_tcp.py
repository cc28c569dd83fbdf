"""What only TCP can get wrong."""

import contextlib
import errno
import socket

import pytest

import stepwire as sw
from tests.support.preloading import FAULTY_NETWORK, captured_log, preloading, variable


@preloading(FAULTY_NETWORK)
def test_a_silent_address_leaves_time_for_the_hosts_next():
    with contextlib.ExitStack() as stack:
        # Once its queue is full, the kernel ignores further calls.
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        stack.enter_context(socket.create_connection(silent.getsockname()))
        with pytest.raises(TimeoutError):
            socket.create_connection(silent.getsockname(), 0.05)
        variable("first_port").value = silent.getsockname()[1]
        url = stack.enter_context(sw.Server("tcp://127.0.0.1:0")).urls[0]
        client = stack.enter_context(sw.connect(url.replace("127.0.0.1", "two-ports"), 3))
        assert client.table("t", 1).step == 0


@preloading(FAULTY_NETWORK)
def test_a_shortage_is_the_listeners_error_and_one_connections_is_not():
    log = captured_log()
    with sw.Server("tcp://127.0.0.1:0") as server:
        for number in (errno.ENETDOWN, errno.EPROTO, errno.EHOSTUNREACH, errno.EMFILE):
            variable("accept_error").value, variable("accept_failures").value = number, 2
            sw.connect(server.urls).close()
            assert variable("accept_failures").value == 0
            assert ("Too many open files; check ulimit" in log.getvalue()) == (
                number == errno.EMFILE
            )
