"""Every call ends within 10% or 0.25 s of its timeout, whatever its servers do.

These tests read the clock, since time is what is promised. A busy machine can only make a call
later, so one that is late is tried again.
"""

import contextlib
import socket
import threading
import time
from functools import partial

import numpy as np
import pytest

import stepwire as sw
from stepwire.client.rpc._deadline import overtime
from stepwire.testing._peers import FRAME
from stepwire.transports import dial
from tests.client.shards import KEYS, die, grads
from tests.support.preloading import FAULTY_NETWORK, preloading
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, in_thread, until

TIMEOUT, ALLOWED = 1.0, 1.25
TRIES = 5


def table(client, name):
    return client.table(name, 2)


def in_a_block(client, name, mode):
    session = table(client, name).session(mode=mode)

    def call():
        with session:
            session.submit(KEYS, grads(1)).wait()

    return call


def in_a_session(method, mode, *arguments):
    def prepare(client, name):
        session = table(client, name).session(mode=mode)
        return lambda: (getattr(session, method)(*arguments), session.flush())

    return prepare


def behind_other_threads(client, name):
    session = table(client, name).session()

    def call():
        for delay in (0.2, 0.5):
            threading.Timer(delay, in_thread, [session.close]).start()
        in_thread(session.commit, KEYS, grads(1))
        time.sleep(0.1)
        session.flush()

    return call


def an_abort(client, name):
    table(client, name).session()
    return table(client, name).abort


def calls(folder):
    """Each prepares a call while the servers answer."""
    modes = [sw.Sync(), sw.Async(), sw.HalfAsync(1), sw.Geo(1)]
    return {
        "save": lambda client, name: partial(client.save, folder / name),
        "load": lambda client, name: partial(client.load, folder / "saved"),
        "checkpoint": lambda client, name: partial(client.checkpoint, name),
        "restore": lambda client, name: partial(client.restore, "saved"),
        "table": lambda client, name: partial(table, client, name),
        "dense": lambda client, name: partial(client.dense, name, np.ones(3000)),
        "drop": lambda client, name: partial(client.drop, table(client, name).name),
        "abort": an_abort,
        "assign": lambda client, name: partial(table(client, name).assign, KEYS, grads(1)),
        "digest": lambda client, name: table(client, name).digest,
        "open": lambda client, name: table(client, name).session,
        "close": lambda client, name: table(client, name).session().close,
        "threads": behind_other_threads,
        **{f"a block in {mode}": partial(in_a_block, mode=mode) for mode in modes},
        **{f"pull in {mode}": in_a_session("pull", mode, KEYS) for mode in modes},
        **{f"commit in {mode}": in_a_session("commit", mode, KEYS, grads(1)) for mode in modes},
    }


def seconds_to_fail(call):
    start = time.monotonic()
    with pytest.raises(sw.StepTimeout):
        call()
    return time.monotonic() - start


def assert_on_time(names, trial):
    """`trial(names)` gives each one's seconds."""
    for _ in range(TRIES):
        late = {name: seconds for name, seconds in trial(names).items() if seconds > ALLOWED}
        if not (names := list(late)):
            return
    pytest.fail(f"with a timeout of {TIMEOUT} s, these took {late}")


def side_by_side(prepared):
    running = {name: in_thread(seconds_to_fail, call) for name, call in prepared.items()}
    return {name: each.result() for name, each in running.items()}


def prepare_all(stack, urls, names, folder):
    prepared = {}
    for number, name in enumerate(names):
        stack.callback(die, client := sw.connect(urls, TIMEOUT))
        prepared[name] = calls(folder)[name](client, f"t{number}")
    return prepared


@pytest.mark.parametrize(
    ("url", "fate"),
    [("tcp", "frozen"), ("tcp", "killed"), ("shm", "frozen"), ("grpc://127.0.0.1:0", "frozen")],
)
def test_servers_that_stop_answering(tmp_path_factory, url, fate):
    def trial(names):
        folder = tmp_path_factory.mktemp("trial")
        with contextlib.ExitStack() as stack:
            servers = [
                stack.enter_context(ServerProcess(fresh_url(url), f"--data-dir={folder / n}"))
                for n in "ab"
            ]
            urls = [each.url + "?ring_bytes=65536" * (url == "shm") for each in servers]
            with sw.connect(urls, PATIENCE) as client:
                table(client, "saved")
                client.save(folder / "saved")
            prepared = prepare_all(stack, urls, [n for n in names if n != "connect"], folder)
            prepared["connect"] = partial(sw.connect, urls, TIMEOUT)
            for server in servers:
                stack.enter_context(server.frozen()) if fate == "frozen" else server.kill()
            return side_by_side(prepared)

    assert_on_time([*calls(None), "connect"], trial)


class SlowProxy(contextlib.ExitStack):
    """Once it is `slow`, each request takes most of a timeout to pass."""

    def __init__(self, url):
        super().__init__()
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        self.url, self.slow = f"tcp://127.0.0.1:{listener.getsockname()[1]}", False
        in_thread(self._accept, listener, int(url.rpartition(":")[2]))

    def _accept(self, listener, port):
        while True:
            near = self.enter_context(listener.accept()[0])
            far = self.enter_context(socket.create_connection(("127.0.0.1", port)))
            in_thread(self._carry, near, far, True)
            in_thread(self._carry, far, near, False)

    def _carry(self, source, sink, upward):
        while header := source.recv(FRAME.size, socket.MSG_WAITALL):
            length = FRAME.unpack(header)[0]
            body = source.recv(length, socket.MSG_WAITALL) if length else b""
            time.sleep(0.7 * TIMEOUT * (self.slow and upward))
            sink.sendall(header + body)


def test_a_call_of_several_slow_requests_has_one_timeout():
    def trial(names):
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(sw.Server("tcp://127.0.0.1:0"))
            proxy = stack.enter_context(SlowProxy(server.urls[0]))
            prepared = prepare_all(stack, proxy.url, names, None)
            proxy.slow = True
            return side_by_side(prepared)

    assert_on_time(["table", "dense", "drop", "abort"], trial)


@pytest.mark.parametrize("scheme", ["tcp", "grpc"])
@preloading(FAULTY_NETWORK)
def test_a_resolver_that_does_not_answer(scheme):
    url = f"{scheme}://unanswered:7070"
    calls = {"connect": partial(sw.connect, url, TIMEOUT), "dial": partial(dial, url, TIMEOUT)}
    assert_on_time(list(calls), lambda names: side_by_side({name: calls[name] for name in names}))


def test_closing_a_client_whose_last_bytes_cannot_arrive():
    def trial(_):
        with ServerProcess("grpc://127.0.0.1:0") as server:
            client = sw.connect(server.url, TIMEOUT)
            with server.frozen():
                start = time.monotonic()
                client.close()
                return {"close": time.monotonic() - start}

    assert_on_time(["close"], trial)


def test_a_caller_that_never_waits_still_gets_a_new_connection(tmp_path):
    with (
        sw.Server("tcp://127.0.0.1:0", data_dir=tmp_path) as first,
        sw.connect(first.urls) as client,
    ):
        session = table(client, "items").session(0, 2)
        pending = session.submit(KEYS, grads(1))
        first.close()
        with sw.Server(first.urls, data_dir=tmp_path), sw.connect(first.urls) as other:
            table(other, "items").session(1, 2).submit(KEYS, grads(1))
            until(lambda: has_ended(pending))
            assert table(other, "items").step == 1


def has_ended(pending):
    with contextlib.suppress(sw.StepTimeout):
        return pending.wait(0) == 0
    return False


@pytest.mark.parametrize("timeout", [0, 0.1, 2.5, 6, 60, 1e6])
def test_the_overtime_leaves_a_margin(timeout):
    assert 0.1 < overtime(timeout) <= 0.7 * max(timeout / 10, 0.25)
