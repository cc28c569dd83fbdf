"""The conversation over TCP that joins two queue pairs.

Each side is a generator that yields whenever it has to wait for its stream's descriptor. The server
pins nothing until a write has reached it over RDMA, which a mere TCP peer cannot bring about.
"""

import contextlib
import errno
import logging
import secrets
import select
import time
from collections.abc import Generator, Iterator
from typing import Annotated, Literal, cast

from msgspec import Meta, Struct

from stepwire.transports._link import Link
from stepwire.transports._stream import Stream
from stepwire.transports.rdma._devices import list_ports
from stepwire.transports.rdma._gids import Overrides, choose_gid
from stepwire.transports.rdma._memlock import RING_SIZES, blame_memlock
from stepwire.transports.rdma._stream import RdmaStream
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error, status_of
from stepwire.wire._messages import Message, decode, encode

log = logging.getLogger("stepwire")

_OFFER, _RING = 256, 257  # Operations that only this conversation has.
_BODY_BYTES_MAX = 2048

_Bits24 = Annotated[int, Meta(ge=0, lt=1 << 24)]
_Mtu = Literal[256, 512, 1024, 2048, 4096]


class Offer(Struct):
    qp: _Bits24
    psn: _Bits24
    lid: Annotated[int, Meta(ge=0, lt=1 << 16)]
    gid: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    mtu: _Mtu
    ring_bytes: int

    def __post_init__(self) -> None:
        if self.ring_bytes not in RING_SIZES:
            raise ValueError(f"ring_bytes must be one of {RING_SIZES}")


class Ring(Struct):
    address: Annotated[int, Meta(ge=0)]
    rkey: Annotated[int, Meta(ge=0, lt=1 << 32)]

    def __post_init__(self) -> None:
        if self.address >> 64:
            raise ValueError("address must fit 64 bits")


class SetUp:
    """One side of the conversation. `host` is this side's address on `lifeline`."""

    def __init__(self, lifeline: Stream, host: str, wanted: Overrides, ring_bytes: int) -> None:
        self._link, self._stream = Link(lifeline), RdmaStream(lifeline)
        self._host, self._wanted, self._ring_bytes = host, wanted, ring_bytes
        self._place = ""  # The device and GID, for messages.

    def as_server(self) -> Stream:
        """Returns at once. The conversation goes on as the stream is read."""
        self._stream.set_up_when_read(self._answer_or_refuse())
        return self._stream

    def as_client(self, seconds: float) -> Stream:
        """Raises OSError where trying again may help."""
        deadline, poll = time.monotonic() + seconds, select.poll()
        poll.register(self._stream.fd, select.POLLIN)
        try:
            for _ in self._ask():
                if not poll.poll(max(deadline - time.monotonic(), 0) * 1000):
                    raise TimeoutError("the server took the connection but did not set up RDMA")
                self._stream.woke()
        except BaseException:
            self._stream.close()
            raise
        return self._stream

    def _ask(self) -> Iterator[None]:
        ours = self._open()
        self._link.send(_OFFER, encode(ours))
        self._connect(ours, (yield from self._expect(_OFFER, Offer)))
        self._link.send(_RING, encode(self._pin()))
        self._stream.knock()
        while (ring := self._receive(_RING, Ring)) is None:
            with self._verbs("get a write through to the server"):
                self._stream.has_heard()
            yield
        self._stream.start(ring.address, ring.rkey)

    def _answer(self) -> Iterator[None]:
        theirs = yield from self._expect(_OFFER, Offer)
        ours = self._open()
        self._connect(ours, theirs)
        self._link.send(_OFFER, encode(ours))
        ring = yield from self._expect(_RING, Ring)
        while not self._stream.has_heard():
            if self._link.receive(0):
                raise error(Code.BAD_FRAME, "expected a write over RDMA")
            yield
        self._link.send(_RING, encode(self._pin()))
        self._stream.start(ring.address, ring.rkey)

    def _answer_or_refuse(self) -> Iterator[None]:
        try:
            yield from self._answer()
        except (OSError, StepwireError) as cause:
            if isinstance(cause, StepwireError):
                status, message = status_of(cause), cause.message
            else:
                status, message = Code.UNREACHABLE, cause.strerror or str(cause)
            level = logging.WARNING if status == Code.MEMLOCK_LIMIT else logging.INFO
            log.log(level, "refused an RDMA connection: %s", message)
            # As a reply to the hello, it is understood by a client that has dialled tcp:// too.
            body = f"on the server, {message}".encode()[:_BODY_BYTES_MAX]
            self._link.send(Op.HELLO, body, status=status)

    def _expect(self, op: int, kind: type[Message]) -> Generator[None, None, Message]:
        while (message := self._receive(op, kind)) is None:
            yield
        return message

    def _receive(self, expected: int, kind: type[Message]) -> Message | None:
        if (frame := self._link.receive(_BODY_BYTES_MAX)) is None:
            return None
        op, status, body = frame
        if status == Code.UNREACHABLE:
            raise ConnectionError(errno.ENETDOWN, body.decode(errors="replace"))
        if status and status != Code.BAD_FRAME:
            raise error(status, body.decode(errors="replace"))
        if op != expected:
            raise error(Code.BAD_FRAME, "only one side speaks rdma://; check the URL's scheme")
        return decode(body, kind)

    def _open(self) -> Offer:
        port, gid = choose_gid(list_ports(), self._host, self._wanted)
        self._place = f"{port.device} port {port.number}, whose GID {gid}"
        with self._verbs("create a queue pair"):
            number = self._stream.open(port.device, port.number, gid.index)
        address = gid.address.packed.hex()
        mtu = cast(_Mtu, port.mtu_bytes)
        return Offer(number, secrets.randbits(24), port.lid, address, mtu, self._ring_bytes)

    def _connect(self, ours: Offer, theirs: Offer) -> None:
        if bool(ours.lid) != bool(theirs.lid):
            raise error(
                Code.TRANSPORT_UNAVAILABLE,
                "one side has chosen an InfiniBand port and the other RoCE; name ports of one "
                "kind with ?device=NAME in the URLs",
            )
        self._ring_bytes = min(ours.ring_bytes, theirs.ring_bytes)
        with self._verbs("find a route to the peer"):
            self._stream.connect(ours, theirs)

    def _pin(self) -> Ring:
        with self._verbs("register memory"):
            return Ring(*self._stream.pin(self._ring_bytes))

    @contextlib.contextmanager
    def _verbs(self, action: str) -> Iterator[None]:
        """Says what a bare errno from verbs was about."""
        try:
            yield
        except OSError as cause:
            raise blame_memlock(cause, self._ring_bytes) or OSError(
                cause.errno,
                f"RDMA cannot {action} on {self._place}: {cause.strerror}; check the fabric, or "
                "choose with ?device=NAME&gid_index=N",
            ) from None
