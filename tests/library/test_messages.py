"""An end in C, with an end in Python. The shared suite has what any two ends must do."""

import contextlib
import hmac
import os
import select
import socket
import subprocess
import sys
import time
from ctypes import byref, c_int

import pytest

import stepwire as sw
from stepwire.testing._peers import MESSAGES, RawPeer, frame, hello_body, proof_body
from stepwire.testing._processes import url_to_dial
from stepwire.testing._settings import urls_under_test
from stepwire.transports import dial, listen
from stepwire.transports._registry import takes_gil
from stepwire.wire._codes import Op
from tests.library import c
from tests.library.building import ROOT
from tests.support.sites import PATIENCE, fresh_url, in_thread, raises, until
from tests.support.users import STRANGER, making_sockets_as, require_root

MESSAGE_OP = 258
URLS = [url for url in urls_under_test() if not takes_gil(url) and "local" not in url]
each_url = pytest.mark.parametrize("url", URLS, ids=lambda url: url.partition(":")[0])


@contextlib.contextmanager
def listening(like, **fields):
    """Gives a listener of the C interface, and the URL to dial."""
    url = fresh_url(like)
    options = c.options("listen", **{"insecure": like not in ("shm", "tcp")} | fields)
    listener = c.result(c.listen, url.encode(), byref(options))
    try:
        yield listener, url_to_dial(url, c.listener_url(listener).decode())
    finally:
        c.listener_close(listener)


@contextlib.contextmanager
def owned(connection):
    try:
        yield connection
    finally:
        c.connection_close(connection, 0)


@contextlib.contextmanager
def accepted_in_c(like, dialler=dial, **fields):
    """Gives the end in C, and what `dialler` made."""
    with listening(like, **fields) as (listener, url):
        dialling = in_thread(dialler, url)
        with (
            owned(c.result(c.accept, listener, PATIENCE)) as ours,
            contextlib.closing(dialling.result()) as theirs,
        ):
            yield ours, theirs


def converse(in_c, in_python):
    for size in (0, 1, 4096, 70_000, 600_001):
        data = os.urandom(size)
        echo = in_thread(lambda: in_python.send(in_python.receive()))
        c.send(in_c, data[: size // 3], b"", data[size // 3 :])
        assert c.receive(in_c) == data
        echo.result()
    in_python.send(b"last")
    in_python.close()
    assert c.receive(in_c) == b"last"
    for call in (c.receive, lambda end: c.send(end, b"more"), c.receive):
        with raises("closed", "the peer has closed"):
            call(in_c)


@each_url
def test_c_listens_and_python_dials(url):
    with accepted_in_c(url) as ends:
        converse(*ends)


@each_url
def test_python_listens_and_c_dials(url):
    with listen(url := fresh_url(url), token="secret") as listener:
        address = url_to_dial(url, listener.url).encode()
        for token, says in [(None, "needs a token"), (b"guess", "is wrong")]:
            with raises("unauthorized", says):
                c.result(c.dial, address, byref(c.options("dial", token=token)), PATIENCE)
        options = c.options("dial", token=b"secret\n")
        with owned(c.result(c.dial, address, byref(options), PATIENCE)) as ours:
            converse(ours, listener.accept())


@each_url
def test_a_loop_on_the_descriptors_never_waits_inside_a_call(url):
    data, sizes = os.urandom(3_000_000), [3_000_000, 0, 10, 10]

    def peer(url):
        with dial(url) as server:
            for size in sizes:
                server.send(data[:size])
            return [server.receive() for _ in sizes]

    with listening(url) as (listener, address), select.epoll() as epoll:
        epoll.register(c.listener_fd(listener), select.EPOLLIN)
        echoed, connection, is_over = in_thread(peer, address), None, False
        while not is_over:
            assert epoll.poll(PATIENCE)
            try:
                if connection is None:
                    connection = c.result(c.accept, listener, 0)
                    epoll.register(
                        c.result(c.connection_fd, connection, kind=c_int), select.EPOLLIN
                    )
                    epoll.unregister(c.listener_fd(listener))
                else:
                    c.send(connection, c.receive(connection, 0), seconds=0)
            except sw.StepwireError as failure:
                is_over = failure.code != "timeout"
        c.connection_close(connection, 0)
        assert echoed.result() == [data[:size] for size in sizes]


@each_url
def test_a_close_with_unread_input_loses_nothing_that_was_sent(url):
    messages = [os.urandom(10_000) for _ in range(50)]
    with accepted_in_c(url) as (ours, theirs):
        c.send(ours, b"never read")
        for message in messages:
            theirs.send(message)
        closing = in_thread(theirs.close, PATIENCE)
        with contextlib.suppress(TimeoutError):
            closing.result(0.2)
        assert [c.receive(ours) for _ in messages] == messages
        closing.result()


@each_url
def test_the_descriptor_still_wakes_after_a_refused_send(url):
    with accepted_in_c(url, message_bytes=1 << 20) as (ours, theirs):
        fd, sent = c.result(c.connection_fd, ours, kind=c_int), 0
        while True:
            time.sleep(0.002)  # After a pause, a send first looks whether the peer has gone.
            try:
                c.send(ours, bytes(1 << 20), seconds=0)
            except sw.StepwireError as failure:
                if failure.code == "limit_exceeded":
                    break
            sent += 1
        answer = in_thread(lambda: theirs.send([theirs.receive()[:1] for _ in range(sent)]))
        while True:
            assert select.select([fd], [], [], PATIENCE)[0]
            with contextlib.suppress(sw.StepwireError):
                assert c.receive(ours, 0) == bytes(sent)
                break
        answer.result()


@pytest.mark.heavy
def test_a_listener_may_take_longer_to_receive_than_our_server_would():
    with accepted_in_c("tcp") as (ours, theirs):
        with raises("timeout"):
            theirs.send(bytes(32 << 20), timeout=40)
        flushing = in_thread(theirs.flush)
        assert c.receive(ours) == bytes(32 << 20)
        flushing.result()


def test_timeouts_say_what_was_awaited():
    with raises("unreachable", r"within 0.05 s \(this user has no such server here\)"):
        c.result(c.dial, fresh_url("shm").encode(), None, 0.05)
    with listening("tcp") as (listener, url):
        with raises("timeout", "nobody has connected to tcp://"):
            c.result(c.accept, listener, 0.01)
        with raises("unreachable", "did not answer the hello"):
            c.result(c.dial, url.encode(), None, 0)
    with accepted_in_c("shm") as (ours, theirs):
        with raises("timeout", "no whole message has come within 0.01 s"):
            c.receive(ours, 0.01)
        with raises("timeout", "do not send them again"):
            c.send(ours, bytes(5 << 20), seconds=0.01)
        arriving = in_thread(theirs.receive)
        c.flush(ours, PATIENCE)
        assert arriving.result() == bytes(5 << 20)


def test_a_dial_waits_for_its_listener():
    url = fresh_url("shm")
    dialling = in_thread(c.result, c.dial, url.encode(), None, PATIENCE)
    with pytest.raises(TimeoutError):
        dialling.result(0.05)
    with listen(url) as listener, listener.accept() as peer, owned(dialling.result()) as ours:
        c.send(ours, b"here")
        assert peer.receive() == b"here"


def test_who_may_connect_is_as_for_the_server(monkeypatch):
    with raises("bad_argument", "needs a token"):
        c.result(c.listen, b"tcp://0.0.0.0:0", None)
    with raises("bad_argument", "must not be empty"), listening("tcp", token=b"\n"):
        pass
    with raises("bad_argument", "Plug-ins need Python"), listening("grpc://127.0.0.1:0"):
        pass
    monkeypatch.setenv("STEPWIRE_TOKEN", "secret")
    with listening("tcp://0.0.0.0:0", insecure=False, advertise=b"127.0.0.1") as (listener, url):
        with raises("address_in_use"):
            c.result(c.listen, url.encode(), None)
        accepting = in_thread(c.result, c.accept, listener, PATIENCE)
        with socket.create_connection(
            ("127.0.0.1", int(url.rpartition(":")[2]))
        ):  # It says nothing.
            with raises("unauthorized"):
                dial(url, token="guess")
            with dial(url) as admitted, owned(accepting.result()) as ours:
                admitted.send(b"in")
                assert c.receive(ours) == b"in"


def test_a_token_is_proved_by_the_listener_too():
    with listen(fresh_url("tcp")) as listener, raises("unauthorized", "the server has none"):
        c.result(c.dial, listener.url.encode(), byref(c.options("dial", token=b"ours")), PATIENCE)


@pytest.mark.parametrize("insecure", [False, True])
def test_another_user_is_admitted_only_by_an_insecure_listener(insecure):
    require_root()
    with listening("tcp", insecure=insecure) as (listener, url):
        accepting = in_thread(c.result, c.accept, listener, PATIENCE)
        if not insecure:
            with making_sockets_as(STRANGER), raises("unauthorized", f"as user {STRANGER}"):
                dial(url, PATIENCE)
        with making_sockets_as(STRANGER if insecure else 0):
            admitted = dial(url, PATIENCE)
        with admitted, owned(accepting.result()) as ours:
            admitted.send(b"in")
            assert c.receive(ours) == b"in"


def said_hello(url, token=None):
    peer = RawPeer(url, hello=False)
    nonce = peer.ask(Op.HELLO, hello_body(MESSAGES))[1][12:]
    message = b"stepwire client " + nonce + bytes(32)
    proof = hmac.digest(token, message, "sha256") if token else bytes(32)
    assert peer.ask(Op.PROOF, proof_body(0, proof))[0] == 0
    return peer


@pytest.mark.parametrize("length", [1, 55, 56, 63, 64, 65, 119, 120, 128, 1000])
def test_the_proof_is_the_standard_hmac(length):
    token = bytes(range(1, 251)).replace(b"\n", b"x").replace(b"\r", b"y") * 4
    with accepted_in_c(
        "tcp", lambda url: said_hello(url, token[:length]), token=token[:length]
    ) as (ours, peer):
        peer.write(frame(MESSAGE_OP, b"by hand", 0))
        assert c.receive(ours) == b"by hand"


@pytest.mark.parametrize(
    "sent",
    [frame(Op.PULL), frame(MESSAGE_OP, bytes(65537))[:100]],
    ids=["another operation", "too long"],
)
def test_a_frame_that_is_no_message_ends_the_connection(sent):
    with accepted_in_c("tcp", said_hello, message_bytes=65536) as (ours, peer):
        peer.write(sent)
        for call in (c.receive, c.receive, lambda end: c.send(end, b"")):
            with raises("bad_frame", "not a message of up to 65,536 bytes"):
                call(ours)


def test_one_thread_receives_at_a_time():
    def is_refused():
        with pytest.raises(sw.StepwireError) as caught:
            c.receive(ours, 0)
        return caught.value.code == "unsupported"

    def receive_when_free():
        while True:
            with contextlib.suppress(sw.StepwireError):
                return c.receive(ours)

    with accepted_in_c("shm") as (ours, theirs):
        first = in_thread(receive_when_free)
        until(is_refused)
        theirs.send(b"mine")
        assert first.result() == b"mine"


HOST = """
import ctypes, os, sys
from tests.library import c, test_messages as m

def state():
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    return int(status["Threads"]), int(status["SigCgt"], 16) >> 6 & 1

logged = []
logger = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)(
    lambda _, level, message: logged.append((level, message))
)
c.set_logger(logger, None)
threads, _ = state()
with m.listening("shm", token=b"a", catch_sigbus=int(sys.argv[1])) as (listener, url):
    if not os.fork():
        with m.raises("forked"):
            c.result(c.accept, listener, 0)
        with m.raises("unauthorized"):
            m.dial(url)
        m.dial(url, token="a").receive()
        os._exit(0)
    with m.owned(c.result(c.accept, listener, 30)) as ours:
        assert state() == (threads, int(sys.argv[1]))
        c.send(ours, b"")
assert os.wait()[1] == 0
assert [(level, b"needs a token" in text) for level, text in logged] == [(20, True)]
"""


@pytest.mark.parametrize("asks", ["0", "1"])
def test_a_host_gets_no_thread_and_only_the_signal_handler_that_it_asks_for(asks):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", HOST, asks], cwd=ROOT, env=environment, check=True)
