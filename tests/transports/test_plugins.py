"""Third-party transports: how they are found, and what a faulty one can and cannot harm."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading

import pytest

import stepwire as sw
from stepwire.testing._peers import RawPeer
from stepwire.testing._reference import assert_rows, batch, expected_rows, make_table, train
from tests.support.sites import PATIENCE, fresh_url, raises, until


@pytest.fixture
def server(unix):
    with sw.Server([fresh_url("unix://test"), fresh_url("tcp")]) as made:
        yield made


@pytest.fixture
def spoil(monkeypatch):
    """Has one method of the plug-in go wrong once, on one thread. Returns an Event for when."""

    def spoil(owner, method, thread, fault):
        sound, happened = getattr(owner, method), threading.Event()

        def spoiled(*arguments):
            if happened.is_set() or threading.current_thread().name != thread:
                return sound(*arguments)
            happened.set()
            if isinstance(fault, BaseException):
                raise fault
            return fault(*arguments)

        monkeypatch.setattr(owner, method, spoiled)
        return happened

    return spoil


def train_and_check(url):
    with sw.connect(url, PATIENCE) as client:
        table = make_table(client)
        want = expected_rows(table, (3,))
        train(client, 0, 1, 3)
        assert_rows(table, want)


@pytest.mark.timeout(300)
def test_the_example_plugin_passes_the_installed_suite(unix, tmp_path):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--pyargs", "stepwire.testing"],
        cwd=tmp_path,
        env=os.environ | {"STEPWIRE_TEST_URLS": "unix://test", "STEPWIRE_TEST_LIGHT": "1"},
        capture_output=True,
        text=True,
    )
    assert re.search(r"\n\d\d+ passed, 1 deselected in ", run.stdout), run.stdout + run.stderr


def test_an_unknown_scheme_lists_the_installed_ones(unix):
    for start in (sw.connect, sw.Server):
        with pytest.raises(ValueError, match=r"grpc, grpcs, rdma, shm, tcp, unix; .* its plug-in"):
            start("quic://localhost:7000")


def test_a_plugins_word_on_its_url_reaches_the_user(unix):
    with pytest.raises(ValueError, match="should look like unix://NAME"):
        sw.connect("UNIX://")


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("import no_such_library", "failed to load: ModuleNotFoundError.*no_such_library"),
        ("raise ValueError('at import')", "failed to load: ValueError"),
        ("", "failed to load: AttributeError"),
        ("Made = str", "is not a stepwire.transports.Transport"),
        ("from stepwire.transports import Transport as Made", "failed to read the URL: TypeError"),
    ],
)
def test_a_broken_plugin_is_named_and_spoils_no_other(unix, install, source, says):
    install("stepwire_broken", source, "broken = stepwire_broken:Made")
    for start in (sw.connect, sw.Server):
        with raises("transport_unavailable", f"{says}.*reinstall or upgrade stepwire_broken"):
            start("broken://x")
    with sw.Server(fresh_url("unix://test")) as server:
        train_and_check(server.urls)


def test_two_plugins_for_one_scheme_are_refused(unix, install):
    install("stepwire_rival", "", "unix = stepwire_rival:Made")
    with raises("transport_unavailable", "stepwire_rival:Made, stepwire_unix:UnixTransport"):
        sw.connect("unix://x")


def test_a_plugin_cannot_replace_a_built_in_scheme(install):
    install("stepwire_usurper", "raise RuntimeError", "tcp = stepwire_usurper:Made")
    with sw.Server(fresh_url("tcp")) as server:
        train_and_check(server.urls)


def test_a_listener_needs_a_token_unless_it_says_that_it_is_private(unix):
    del unix.UnixListener.private
    url = fresh_url("unix://test")
    with pytest.raises(ValueError, match="needs a token"):
        sw.Server(url)
    with sw.Server(url, token="secret"), raises("unauthorized"):
        sw.connect(url)


@pytest.mark.parametrize(("method", "start"), [("listen", sw.Server), ("dial", sw.connect)])
@pytest.mark.parametrize("fault", [KeyError("oops"), lambda *_: None], ids=["raises", "none"])
def test_a_fault_at_the_start_is_raised_at_once(unix, spoil, method, start, fault):
    spoil(
        unix.UnixTransport,
        method,
        "MainThread" if method == "listen" else "stepwire-dialler",
        fault,
    )
    with raises("transport_unavailable", f"failed to {method}"):
        start(fresh_url("unix://test"))


@pytest.mark.parametrize("thread", ["stepwire-acceptor", "stepwire-loop", "MainThread"])
@pytest.mark.parametrize(
    ("method", "fault", "says"),
    [
        ("read", KeyError("oops"), "oops"),
        ("read", lambda _, size: bytes(size + 1), "returned"),
        ("read", lambda *_: "text", "must return bytes or None"),
        ("write", KeyError("oops"), "oops"),
        ("write", lambda _, data: len(data) + 1, "must return a count"),
        ("write", lambda *_: -1, "must return a count"),
        ("write", lambda *_: None, "must return a count"),
        ("events", KeyError("oops"), "oops"),
        ("events", lambda *_: -1, "must return POLLIN"),
    ],
)
def test_a_faulty_stream_loses_only_its_connection(
    unix, server, spoil, caplog, thread, method, fault, says
):
    with contextlib.closing(RawPeer(server.urls[1])) as bystander:
        happened = spoil(unix.UnixStream, method, thread, fault)
        # A quick peer can spare a thread its sleep, and so the call of events().
        until(lambda: sw.connect(server.urls[0]).table("other", 1).step or happened.is_set())
        train_and_check(server.urls[0])
        assert bystander.ask(999)[0] != 0
    until(lambda: says in caplog.text)
    assert "the unix:// plug-in lost a connection" in caplog.text


@pytest.mark.parametrize("fault", [KeyError("oops"), SystemExit("oops")], ids=repr)
@pytest.mark.parametrize(
    ("owner", "method", "thread"),
    [
        ("UnixListener", "accept", "stepwire-acceptor"),
        ("UnixStream", "fileno", "stepwire-acceptor"),
        ("UnixStream", "read", "stepwire-acceptor"),
        ("UnixStream", "read", "stepwire-loop"),
        ("UnixStream", "close", "stepwire-loop"),
    ],
)
def test_no_exception_ends_a_servers_thread(
    unix, server, spoil, caplog, owner, method, thread, fault
):
    spoil(getattr(unix, owner), method, thread, fault)
    sw.connect(server.urls[0]).close()
    until(lambda: "oops" in caplog.text)
    train_and_check(server.urls[0])


def test_a_stream_that_never_sleeps_does_not_keep_the_acceptor(unix):
    urls = [fresh_url("unix://test"), fresh_url("tcp")]
    unix.UnixStream.events = lambda *_: 0
    with (
        sw.Server(urls, limits=sw.Limits(hello_seconds=1)) as server,
        contextlib.closing(RawPeer(urls[0], hello=False)) as silent,
    ):
        silent.wait_for_the_end()
        train_and_check(server.urls[1])


def test_a_stream_may_move_one_byte_at_a_time(unix, server):
    read, write = unix.UnixStream.read, unix.UnixStream.write
    unix.UnixStream.read = lambda self, size: read(self, 1)
    unix.UnixStream.write = lambda self, data: write(self, data[:1])
    train_and_check(server.urls[0])


@pytest.mark.parametrize("raised", [KeyboardInterrupt, TimeoutError, RuntimeError])
def test_a_signals_exception_passes_through_a_plugin(unix, server, spoil, caplog, raised):
    def handler(*_):
        raise raised("from the handler")

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with sw.connect(server.urls[0]) as client:
            table = make_table(client)
            want = expected_rows(table, (1,))
            with table.session() as session:
                keys, noise = batch(0, 0, 5)
                grads = session.pull(keys) + noise
                spoil(
                    unix.UnixStream,
                    "read",
                    "MainThread",
                    lambda *_: signal.raise_signal(signal.SIGUSR1),
                )
                with pytest.raises(raised, match="from the handler"):
                    session.commit(keys, grads)
            assert_rows(table, want)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not caplog.text
