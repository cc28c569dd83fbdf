"""`listen` and `dial`: whole messages, in order, with every wait bounded."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._processes import processes, url_to_dial
from stepwire.testing._settings import LIGHT, PATIENCE
from stepwire.testing._sites import fresh_url
from stepwire.testing._waits import in_thread, raises, until
from stepwire.transports import Connection, MessageListener, dial, listen

# No transport's buffers take so many bytes, so a sender has to wait for its peer.
LONG_BYTES = 1 << 20 if LIGHT else 40 << 20
Ends = tuple[Connection, Connection]


@contextlib.contextmanager
def listening(like: str, **options: Any) -> Iterator[tuple[MessageListener, str]]:
    url = like if like.startswith("local") else fresh_url(like)
    with listen(url, PATIENCE, insecure=True, **options) as listener:
        yield listener, url_to_dial(url, listener.url)


@contextlib.contextmanager
def connected(like: str, **options: Any) -> Iterator[Ends]:
    with (
        listening(like, **options) as (listener, url),
        dial(url, PATIENCE) as near,
        listener.accept() as far,
    ):
        yield near, far


@pytest.fixture
def ends(url: str) -> Iterator[Ends]:
    with connected(url) as made:
        yield made


def is_readable(source: Any, seconds: float = 0) -> bool:
    return bool(select.select([source], [], [], seconds)[0])


def echo(connection: Connection, count: int) -> None:
    for _ in range(count):
        connection.send(connection.receive())


def fill(connection: Connection, message: bytes) -> tuple[int, sw.StepTimeout]:
    """Sends until the transport takes no more, and returns how many messages that was."""
    for count in range(1, 100):
        try:
            connection.send(message, timeout=0.2)
        except sw.StepTimeout as late:
            return count, late
    raise AssertionError("the transport buffers without a bound")


def test_any_buffer_arrives_whole_and_in_order(ends: Ends) -> None:
    near, far = ends
    matrix, noise = np.arange(12, dtype=np.float32).reshape(3, 4), os.urandom(300_001)
    sent: list[Any] = [b"", b"a", bytearray(b"bc"), matrix, matrix.T, [], noise]
    sent += [[b"head", matrix[:0], memoryview(noise)[1:]], [noise[n : n + 20] for n in range(3000)]]
    wanted = [b"".join(map(bytes, each if isinstance(each, list) else [each])) for each in sent]
    echoing = in_thread(echo, far, len(sent))
    for message in sent:
        near.send(message)
    assert [near.receive() for _ in sent] == wanted
    echoing.result()
    with pytest.raises(TypeError, match="bytes-like"):
        near.send("text")  # type: ignore[arg-type]
    with pytest.raises(ValueError, match="timeout"):
        near.receive(-1)


def test_both_ends_send_long_messages_before_either_receives(ends: Ends) -> None:
    def swap(end: Connection) -> bytes:
        end.send(message)
        return end.receive()

    message = os.urandom(LONG_BYTES)
    assert all(each.result() == message for each in [in_thread(swap, end) for end in ends])


def test_threads_send_while_others_receive(ends: Ends) -> None:
    def send(thread: int) -> None:
        for n in range(count):
            near.send([bytes([thread, n]), bytes([n]) * (n * n * 37 % 90_000)])

    (near, far), count = ends, 10 if LIGHT else 150
    work = [in_thread(send, thread) for thread in range(3)]
    work.append(in_thread(echo, far, 3 * count))
    received = [near.receive() for _ in range(3 * count)]
    for thread in range(3):
        assert [each[1] for each in received if each[0] == thread] == list(range(count))
    assert all(each[2:] == each[1:2] * (each[1] ** 2 * 37 % 90_000) for each in received)
    for each in work:
        each.result()


def test_timeouts_lose_and_repeat_nothing(ends: Ends) -> None:
    near, far = ends
    with raises("timeout", "within 0.01 s"):
        far.receive(timeout=0.01)
    message = bytearray(os.urandom(LONG_BYTES))
    wanted, (count, late) = bytes(message), fill(near, message)  # type: ignore[arg-type]
    message[:] = b""  # The caller has its buffer back.
    received: list[bytes] = []
    while len(received) < count:
        with contextlib.suppress(sw.StepTimeout):
            late.pending.wait(0)
        with contextlib.suppress(sw.StepTimeout):
            received.append(far.receive(timeout=0.001))
    near.send(b"next")
    assert (received == [wanted] * count, far.receive()) == (True, b"next")


def test_the_limit_holds_in_both_directions_and_bounds_what_waits(url: str) -> None:
    with connected(url, message_bytes=1 << 20) as ends:
        for end in ends:
            with raises("limit_exceeded", "1,048,577 bytes .* message_bytes of 1,048,576"):
                end.send([bytes(1 << 20), b"!"])
        with raises("limit_exceeded", "has yet to take"):
            for _ in range(1000):
                with contextlib.suppress(sw.StepTimeout):
                    ends[0].send(bytes(1 << 20), timeout=0)
        ends[0].close(0)


def test_the_descriptors_are_readable_just_while_there_is_work(url: str) -> None:
    with listening(url) as (listener, address):
        assert not is_readable(listener)
        with raises("timeout", "nobody has connected"):
            listener.accept(timeout=0)
        with dial(address, PATIENCE) as near:
            assert is_readable(listener, PATIENCE)
            with listener.accept(timeout=0) as far:
                assert not is_readable(listener)
                for burst in (1, 3, 1):
                    until(lambda: not has_work(far))
                    for _ in range(burst):
                        near.send(b"x")
                    for _ in range(burst):
                        assert is_readable(far, PATIENCE)
                        assert far.receive() == b"x"
                near.close()
                assert is_readable(far, PATIENCE)
                with raises("closed", "the peer"):
                    far.receive()


def has_work(connection: Connection) -> bool:
    """A descriptor may also be readable for the transport's own sake, which a receive settles."""
    if not is_readable(connection):
        return False
    with raises("timeout"):
        connection.receive(timeout=0)
    return True


def test_a_close_delivers_what_was_sent_and_ends_other_threads_waits(ends: Ends) -> None:
    near, far = ends
    waiting = in_thread(near.receive)
    near.send(b"last")
    near.close()
    with raises("closed", "has been closed"):
        waiting.result(PATIENCE)
    assert far.receive() == b"last"
    for call in (far.receive, lambda: far.send(b""), near.receive, near.flush, near.fileno):
        with raises("closed"):
            call()


def _dial_fork_and_die(url: str) -> None:
    connection = dial(url, PATIENCE)
    if (child := os.fork()) == 0:
        try:
            with raises("forked"):
                connection.receive()
            connection.close()
            signal.pause()
        finally:
            os._exit(1)
    connection.send(str(child).encode())
    connection.receive()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_dead_peer_is_noticed_although_its_child_lives(url: str) -> None:
    with listening(url) as (listener, address):
        peer = processes.Process(target=_dial_fork_and_die, args=(address,))
        peer.start()
        with listener.accept() as far:
            child = int(far.receive())
            try:
                far.send(b"")
                with raises("closed", "the peer"):
                    far.receive()
                assert Path(f"/proc/{child}/stat").read_text().rpartition(") ")[2][0] != "Z"
            finally:
                os.kill(child, signal.SIGKILL)
                peer.join()


def test_ctrl_c_ends_each_wait(url: str) -> None:
    with listening(url) as (listener, _), connected(url) as (near, far):
        fill(far, bytes(LONG_BYTES))
        for wait in (listener.accept, far.receive, far.flush, lambda: dial(fresh_url("shm"))):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
        near.close(0)


def test_who_may_connect(url: str) -> None:
    with listening(url, token="secret") as (listener, address):
        for token in (None, "guess"):
            with raises("unauthorized", "token"):
                dial(address, PATIENCE, token=token)
        with raises("unsupported", r"listener for messages.*dial\(\)"):
            sw.connect(address, PATIENCE, token="secret")
        assert not is_readable(listener)
        dial(address, PATIENCE, token="secret").close()
    with raises("closed", "listener"):
        listener.accept()
    with raises("unreachable", "within 0.1 s"):
        dial(address, 0.1)
    with (
        sw.Server(
            wanted := fresh_url("shm" if url.startswith("local") else url), insecure=True
        ) as server,
        raises("unsupported", r"a stepwire server.*connect\(\)"),
    ):
        dial(url_to_dial(wanted, server.urls[0]), PATIENCE)


def test_messages_in_place_mix_with_the_others(ends: Ends) -> None:
    near, far = ends
    sizes = [0, 1, 4097, 100_000, LONG_BYTES // 8, 5] * 4
    messages = [np.random.default_rng(n).bytes(size) for n, size in enumerate(sizes)]

    def send_all() -> None:
        for n, message in enumerate(messages):
            if n % 5 == 4:
                near.send(message)
                continue
            with contextlib.suppress(KeyError), near.send_in_place(3):
                raise KeyError  # This message is never sent.
            with near.send_in_place(len(message)) as room:
                room[:] = message

    sending = in_thread(send_all)
    for n, message in enumerate(messages):
        assert (far.receive() if n % 7 == 6 else far.receive_in_place()) == message
    sending.result()


def test_a_message_in_place_holds_until_the_next_receive_and_its_view_past_the_close(
    ends: Ends,
) -> None:
    near, far = ends
    with near.send_in_place(5) as room:
        room[:] = b"first"
    first = far.receive_in_place()
    for _ in range(40):
        with contextlib.suppress(sw.StepTimeout):
            near.send(bytes(1 << 16), timeout=0)
        far.send(b"meanwhile")
    near.close(0)
    far.close(0)
    assert (bytes(first), first.readonly, len(bytes(room))) == (b"first", True, 5)
