"""No copy of a request, late or sent again, undoes what has been acknowledged since."""

import contextlib
import socket
import threading

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._peers import FRAME
from stepwire.wire._codes import Op
from tests.support.sites import PATIENCE, in_thread, until


class Proxy(contextlib.ExitStack):
    """Can reset its client at a request, and keep its own connection to the server open."""

    def __init__(self, url):
        super().__init__()
        self.port = int(url.rpartition(":")[2])
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self.url = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._reset_at, self._containing, self._forwards = None, b"", False
        self.kept = None  # The connection to the server, and the request that it has yet to carry.
        self.may_reconnect = threading.Event()
        self.may_reconnect.set()
        in_thread(self._accept)

    def keep(self, op, containing=b""):
        self._reset_at, self._containing, self._forwards = op, containing, False

    def lose_the_reply_to(self, op):
        self._reset_at, self._forwards = op, True
        self.may_reconnect.clear()

    def deliver_late(self):
        """Returns once the server has ended that connection, or has answered."""
        far, request = self.kept
        with contextlib.suppress(OSError):
            far.sendall(request)
            far.recv(1)

    def _accept(self):
        while True:
            near = self.enter_context(self._listener.accept()[0])
            self.may_reconnect.wait(PATIENCE)
            far = self.enter_context(socket.create_connection(("127.0.0.1", self.port)))
            in_thread(self._carry, near, far)

    def _carry(self, near, far):
        """The client asks one thing at a time."""
        while request := receive_frame(near):
            if FRAME.unpack_from(request)[1] == self._reset_at and self._containing in request:
                self._reset_at = None
                if self._forwards:
                    far.sendall(request)
                    receive_frame(far)
                self.kept = far, request
                near.shutdown(socket.SHUT_RDWR)
                return
            far.sendall(request)
            near.sendall(receive_frame(far))


def receive_frame(connection):
    header = connection.recv(FRAME.size, socket.MSG_WAITALL)
    length = FRAME.unpack(header)[0] if header else 0
    return header + (connection.recv(length, socket.MSG_WAITALL) if length else b"")


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture
def server(stack, tmp_path):
    return stack.enter_context(sw.Server("tcp://127.0.0.1:0", data_dir=tmp_path / "data"))


@pytest.fixture
def proxy(stack, server):
    return stack.enter_context(Proxy(server.urls[0]))


@pytest.fixture
def near(stack, proxy):
    """A client behind the proxy."""
    return stack.enter_context(sw.connect(proxy.url, PATIENCE))


@pytest.fixture
def direct(stack, server):
    return stack.enter_context(sw.connect(server.urls, PATIENCE))


def items(client):
    return client.table("items", 1, optimizer=sw.SGD(1), initializer=sw.Zeros())


def train(client):
    with items(client).session(timeout=10) as session:
        for _ in range(10):
            session.commit([7], [[-1.0]])
    return items(client).pull(7)[0]


EDITS = {
    Op.ASSIGN: (lambda client: items(client).assign([7], [[100.0]]), 110),
    Op.DELETE: (lambda client: items(client).delete([7]), 10),
}


@pytest.mark.parametrize("op", EDITS, ids=lambda op: op.name)
def test_a_late_edit_undoes_no_step(proxy, near, direct, op):
    edit, want = EDITS[op]
    proxy.keep(op)
    edit(near)
    assert train(direct) == want
    proxy.deliver_late()
    assert items(direct).pull(7) == want


@pytest.mark.parametrize("meanwhile", ["steps", "a restart", "a compaction and a restart"])
@pytest.mark.parametrize("op", EDITS, ids=lambda op: op.name)
def test_an_edit_that_is_sent_again_is_applied_once(
    stack, server, proxy, near, direct, tmp_path, op, meanwhile
):
    edit, want = EDITS[op]
    proxy.lose_the_reply_to(op)
    call = in_thread(edit, near)
    until(lambda: proxy.kept)
    assert train(direct) == want
    for log_bytes in {"steps": [], "a restart": [1 << 30]}.get(meanwhile, [1, 1 << 30]):
        server.close()
        limits = sw.Limits(log_bytes=log_bytes)
        server = sw.Server(server.urls, data_dir=tmp_path / "data", limits=limits)
        stack.enter_context(server)
        while log_bytes == 1 and (tmp_path / "data/log-0000000001").exists():
            items(direct).delete(np.arange(8, 50_000))
    proxy.may_reconnect.set()
    call.result()
    assert items(direct).pull(7) == want


def test_a_late_creation_does_not_bring_a_dropped_table_back(proxy, near, direct):
    proxy.keep(Op.TABLE, b'"dim"')
    items(near)
    assert direct.drop("items")
    proxy.deliver_late()
    assert direct.stats()[0]["tables"] == []


@pytest.mark.parametrize("op", [Op.SAVE, Op.LOAD, Op.SWAP], ids=lambda op: op.name)
def test_a_late_request_of_a_transfer_holds_or_replaces_no_table(proxy, near, direct, tmp_path, op):
    train(direct)
    direct.checkpoint("saved")
    proxy.keep(op)
    near.checkpoint("again") if op == Op.SAVE else near.restore("saved")
    assert train(direct) == 20
    proxy.deliver_late()
    assert train(direct) == 30


def test_a_swap_that_is_sent_again_after_a_restart_is_applied_once(
    stack, server, proxy, near, direct, tmp_path
):
    train(direct)
    direct.checkpoint("saved")
    proxy.lose_the_reply_to(Op.SWAP)
    call = in_thread(near.restore, "saved")
    until(lambda: proxy.kept)
    server.close()
    stack.enter_context(sw.Server(server.urls, data_dir=tmp_path / "data"))
    assert train(direct) == 20
    proxy.may_reconnect.set()
    call.result()
    assert items(direct).pull(7) == 20
