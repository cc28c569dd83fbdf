"""The hello that starts every connection, and the proof of the token.

Each side is a generator that yields whenever it has to wait for its link.
"""

import hmac
import os
import secrets
import select
import time
from collections.abc import Callable, Generator

from stepwire.transports._link import Link
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error, status_of
from stepwire.wire._messages import Challenge, Hello, Message, Proof, Welcome, decode, encode

FRAME_VERSION = 1
# A stranger's connection holds no more than this, and the link's own few KiB.
_BODY_BYTES_MAX = 2048


def find_token(token: str | None) -> bytes | None:
    """The token given, or else the one in the environment."""
    if token is None:
        return os.environb.get(b"STEPWIRE_TOKEN") or None
    if not isinstance(token, str):
        raise TypeError(f"token must be a string, not {type(token).__name__}")
    if not token:
        raise ValueError("token must not be empty")
    return os.fsencode(token)


def _prove(token: bytes, nonce: str) -> str:
    return hmac.new(token, b"stepwire hello " + nonce.encode(), "sha256").hexdigest()


def _expect(link: Link, expected: Op, kind: type[Message]) -> Generator[None, None, Message]:
    while (frame := link.receive(_BODY_BYTES_MAX)) is None:
        yield
    op, status, body = frame
    if op != expected:
        raise error(Code.BAD_FRAME, "the peer does not speak stepwire's protocol")
    if status:
        raise error(status, body.decode(errors="replace"))
    return decode(body, kind)


def answer_hello(
    link: Link, token: bytes | None, welcome: Callable[[], Welcome]
) -> Generator[None, None, None]:
    """The server's side. A refusal, which `welcome` may raise too, is sent and then raised."""
    op = Op.HELLO
    try:
        hello = yield from _expect(link, op, Hello)
        if FRAME_VERSION not in hello.versions:
            raise error(
                Code.UNSUPPORTED,
                f"the server speaks frame version {FRAME_VERSION} only; upgrade stepwire there",
            )
        nonce = secrets.token_hex(32)
        link.send(op, encode(Challenge(FRAME_VERSION, nonce if token else None)))
        op = Op.PROOF
        proof = (yield from _expect(link, op, Proof)).proof
        if token and not hmac.compare_digest(_prove(token, nonce).encode(), (proof or "").encode()):
            raise error(
                Code.UNAUTHORIZED,
                f"{'the token is wrong' if proof else 'the server needs a token'}; pass the "
                "server's as token=, or set STEPWIRE_TOKEN",
            )
        link.send(op, encode(welcome()))
    except StepwireError as refusal:
        link.send(op, refusal.message.encode(), status=status_of(refusal))
        raise


def _say_hello(link: Link, token: bytes | None) -> Generator[None, None, Welcome]:
    link.send(Op.HELLO, encode(Hello([FRAME_VERSION])))
    nonce = (yield from _expect(link, Op.HELLO, Challenge)).nonce
    link.send(Op.PROOF, encode(Proof(_prove(token, nonce) if token and nonce else None)))
    return (yield from _expect(link, Op.PROOF, Welcome))


def say_hello(link: Link, token: bytes | None, seconds: float) -> Welcome:
    """The client's side. Raises OSError where trying again may help."""
    deadline = time.monotonic() + seconds
    conversation = _say_hello(link, token)
    while True:
        try:
            next(conversation)
        except StopIteration as end:
            welcome: Welcome = end.value
            return welcome
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("the server took the connection but did not answer the hello")
        if events := link.events():
            poll = select.poll()
            poll.register(link.stream.fd, events)
            poll.poll(left * 1000)
        link.stream.woke()
