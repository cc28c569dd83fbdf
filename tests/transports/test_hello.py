"""Hellos that are refused: of another version, or malformed. rdma/test_cards.py has the offers."""

import contextlib
import re
import select
from collections.abc import Callable, Iterator

import pytest

import stepwire as sw
from stepwire.testing._peers import FRAME, MESSAGES, RawPeer, frame, hello_body, proof_body
from stepwire.transports import dial, listen
from stepwire.transports._registry import find_endpoint
from stepwire.wire._codes import Code, Op
from tests.support import versions
from tests.support.sites import PATIENCE, fresh_url, in_thread, raises
from tests.support.versions import EARLIER, LATER_BODY, mismatch

each_transport = pytest.mark.parametrize("like", ["shm", "tcp", "grpc://127.0.0.1:0"])


class RawServer(RawPeer):
    """Takes one connection, and stops listening when it is closed."""

    def __init__(self, url: str) -> None:
        self.listener = find_endpoint(url).listen(None)

    def accept(self) -> None:
        while (stream := self.listener.accept()) is None:
            assert select.select([self.listener], [], [], PATIENCE)[0]
        self.stream = stream

    def close(self) -> None:
        super().close()
        self.listener.close()


@pytest.fixture
def peer() -> Iterator[RawPeer]:
    with (
        sw.Server(fresh_url("tcp")) as server,
        contextlib.closing(RawPeer(server.urls[0], hello=False)) as connected,
    ):
        yield connected


@each_transport
def test_a_client_of_another_version_is_refused(like: str) -> None:
    with sw.Server(fresh_url(like)) as server, listen(fresh_url(like)) as listener:
        for url, hello, version in [
            (server.urls[0], versions.JSON_HELLO, EARLIER),
            (server.urls[0], LATER_BODY, "4"),
            (server.urls[0], LATER_BODY[:12], "4"),
            (listener.url, versions.JSON_HELLO_FOR_MESSAGES, EARLIER),
            (listener.url, LATER_BODY, "4"),
        ]:
            with contextlib.closing(RawPeer(url, hello=False)) as peer:
                refusal = Code.UNSUPPORTED, mismatch(client=version).encode()
                assert peer.ask(Op.HELLO, hello) == refusal
                peer.wait_for_the_end()


@each_transport
@pytest.mark.parametrize("connect", [sw.connect, dial])
@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (versions.JSON_HELLO_REFUSAL, mismatch(server=EARLIER)),
        (frame(Op.HELLO, LATER_BODY), mismatch(server="4")),
        (versions.refusal(Code.UNSUPPORTED, b"in its own words"), "in its own words"),
    ],
    ids=["earlier", "later", "later and refusing"],
)
def test_a_server_of_another_version_is_refused_without_a_second_try(
    like: str, connect: Callable[[str, float], object], answer: bytes, says: str
) -> None:
    with contextlib.closing(RawServer(fresh_url(like))) as server:
        connecting = in_thread(connect, server.listener.url, PATIENCE)
        server.accept()
        assert server.read(FRAME.size + 16)[FRAME.size :].startswith(b"stepwire\3\0\0\0")
        server.write(answer)
        with raises("unsupported", re.escape(says)):
            connecting.result()


@pytest.mark.parametrize(
    ("hello", "code", "says"),
    [
        (b"", Code.UNSUPPORTED, "upgrade"),
        (hello_body()[:11], Code.UNSUPPORTED, "upgrade"),
        (hello_body()[:12], Code.BAD_FRAME, "hello has 12 bytes, and not 16"),
        (hello_body() + b"\0", Code.BAD_FRAME, "hello has 17 bytes, and not 16"),
        (hello_body(MESSAGES), Code.UNSUPPORTED, "has a stepwire server"),
        (hello_body(7), Code.UNSUPPORTED, "has a stepwire server"),
    ],
)
def test_a_bad_hello_is_refused(peer: RawPeer, hello: bytes, code: Code, says: str) -> None:
    status, message = peer.ask(Op.HELLO, hello)
    assert (status, says in message.decode()) == (code, True), message


@pytest.mark.parametrize(
    ("proof", "says"),
    [
        (proof_body(0), "`channel` is 0"),
        (proof_body(2**63), "`channel` is 9,223"),
        (proof_body(1)[:32], "proof has 32 bytes, and not 40"),
    ],
)
def test_a_client_of_tables_must_name_a_channel(peer: RawPeer, proof: bytes, says: str) -> None:
    assert peer.ask(Op.HELLO, hello_body())[0] == Code.OK
    status, message = peer.ask(Op.PROOF, proof)
    assert (status, says in message.decode()) == (Code.BAD_FRAME, True), message


def test_a_second_connection_of_a_channel_ends_the_first() -> None:
    with sw.Server(fresh_url("tcp")) as server, contextlib.ExitStack() as stack:
        first, other, second = (
            stack.enter_context(contextlib.closing(RawPeer(server.urls[0], channel=channel)))
            for channel in (2**63 - 1, 1, 2**63 - 1)
        )
        first.wait_for_the_end()
        assert [each.ask(Op.STATS)[0] for each in (other, second)] == [Code.OK] * 2
