"""Hellos that are refused: of another version, malformed, or without the token's proof.

rdma/test_cards.py has the offers.
"""

import contextlib
import hmac
import re
import secrets
import select
import struct
from collections.abc import Callable, Iterator

import pytest

import stepwire as sw
from stepwire.testing._peers import FRAME, MESSAGES, RawPeer, frame, hello_body, proof_body
from stepwire.transports import dial, listen
from stepwire.transports._registry import find_endpoint
from stepwire.wire._codes import Code, Op
from tests.support import versions
from tests.support.sites import PATIENCE, fresh_url, in_thread, raises, until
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
            (server.urls[0], LATER_BODY, "7"),
            (server.urls[0], LATER_BODY[:12], "7"),
            (listener.url, versions.JSON_HELLO_FOR_MESSAGES, EARLIER),
            (listener.url, LATER_BODY, "7"),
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
        (frame(Op.HELLO, LATER_BODY), mismatch(server="7")),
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
        assert server.read(FRAME.size + 16)[FRAME.size :].startswith(b"stepwire\6\0\0\0")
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
        (proof_body(1)[:32], "proof has 32 bytes, and not 72"),
    ],
)
def test_a_client_of_tables_must_name_a_channel(peer: RawPeer, proof: bytes, says: str) -> None:
    assert peer.ask(Op.HELLO, hello_body())[0] == Code.OK
    status, message = peer.ask(Op.PROOF, proof)
    assert (status, says in message.decode()) == (Code.BAD_FRAME, True), message


def prove(side: str, token: bytes, nonces: bytes) -> bytes:
    return hmac.digest(token, f"stepwire {side} ".encode() + nonces, "sha256")


@each_transport
@pytest.mark.parametrize("insecure", [False, True])
def test_a_client_with_a_token_has_nothing_to_do_with_a_server_without(
    like: str, insecure: bool
) -> None:
    says = "the client has a token, and the server has none; start"
    with sw.Server(fresh_url(like), insecure=insecure) as server, raises("unauthorized", says):
        sw.connect(server.urls, PATIENCE, token="ours")
    with listen(fresh_url(like), insecure=insecure) as listener:
        with raises("unauthorized", says):
            dial(listener.url, PATIENCE, token="ours")
        with raises("timeout"):
            listener.accept(0)


@each_transport
@pytest.mark.parametrize("connect", [sw.connect, dial])
def test_a_client_takes_only_the_servers_proof_for_this_hello(
    like: str, connect: Callable[..., sw.Client]
) -> None:
    challenge, earlier = secrets.token_bytes(32), []

    def genuine(proof: bytes, nonces: bytes) -> bytes:
        assert proof == prove("client", b"ours", nonces)
        earlier.append(prove("server", b"ours", nonces))
        return earlier[0]

    forgeries = [
        lambda proof, nonces: bytes(32),
        lambda proof, nonces: proof,
        lambda proof, nonces: earlier[0],
        lambda proof, nonces: prove("server", b"theirs", nonces),
    ]
    with contextlib.closing(RawServer(fresh_url(like))) as server:
        for answer in [genuine, *forgeries]:
            connecting = in_thread(lambda: connect(server.listener.url, PATIENCE, token="ours"))
            server.accept()
            preamble = server.reply()[2][:12]
            server.write(frame(Op.HELLO, preamble + challenge, 0))
            proof, _, nonce = struct.unpack("<32sQ32s", server.reply()[2])
            welcome = struct.pack("<16xII32s", 1 << 16, 1 << 16, answer(proof, challenge + nonce))
            server.write(frame(Op.PROOF, welcome, 0))
            if answer is genuine:
                connected = connecting.result()
                server.stream.close()
                connected.close()
                continue
            with pytest.raises(ConnectionError):  # The client hangs up without another byte.
                server.read(1)
            server.stream.close()
            with raises("unauthorized", "has not proved that it has the client's token"):
                connecting.result()


@pytest.mark.parametrize("token", [b"writes", b"reads"])
def test_a_server_takes_only_the_clients_proof_for_this_hello(token: bytes) -> None:
    nonce, earlier = secrets.token_bytes(32), []

    def say_hello(proof_for: Callable[[bytes], bytes]) -> tuple[int, bytes]:
        with contextlib.closing(RawPeer(server.urls[0], hello=False)) as peer:
            earlier.append(nonces := peer.ask(Op.HELLO, hello_body())[1][12:] + nonce)
            return peer.ask(Op.PROOF, proof_body(1, proof_for(nonces), nonce))

    with sw.Server(fresh_url("tcp"), token="writes", read_token="reads") as server:
        status, welcome = say_hello(lambda nonces: prove("client", token, nonces))
        assert (status, welcome[24:]) == (Code.OK, prove("server", token, earlier[0]))
        for forgery in (
            lambda nonces: prove("client", token, earlier[0]),
            lambda nonces: prove("server", token, nonces),
        ):
            assert say_hello(forgery)[0] == Code.UNAUTHORIZED


def test_a_client_does_not_go_on_with_a_server_that_has_restarted_without_its_token() -> None:
    with sw.Server(url := fresh_url("shm"), token="ours"):
        client = sw.connect(url, PATIENCE, token="ours")
    with sw.Server(url), client, raises("unauthorized", "the server has none"):
        client.table("t", 1)


def test_a_follower_with_a_token_takes_nothing_from_a_leader_without(
    caplog: pytest.LogCaptureFixture,
) -> None:
    with (
        sw.Server(fresh_url("tcp")) as leader,
        sw.Server(fresh_url("shm"), follow=leader.urls[0], token="ours"),
    ):
        until(lambda: re.search("cannot follow .* the server has none", caplog.text))


def test_a_local_server_has_its_clients_token(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("STEPWIRE_TOKEN", "from the environment")
    for token in (None, "given"):
        with sw.connect("local://", token=token) as client:
            assert client.table("t", 1).step == 0


def test_a_second_connection_of_a_channel_ends_the_first() -> None:
    with sw.Server(fresh_url("tcp")) as server, contextlib.ExitStack() as stack:
        first, other, second = (
            stack.enter_context(contextlib.closing(RawPeer(server.urls[0], channel=channel)))
            for channel in (2**63 - 1, 1, 2**63 - 1)
        )
        first.wait_for_the_end()
        assert [each.ask(Op.STATS)[0] for each in (other, second)] == [Code.OK] * 2
