"""Peers that work on a transport's bytes: one that speaks frames by hand, and a relay."""

import contextlib
import json
import secrets
import select
import struct
import threading
import time

from stepwire.testing._processes import url_to_dial
from stepwire.testing._settings import PATIENCE
from stepwire.testing._sites import fresh_url
from stepwire.transports._links import Link
from stepwire.transports._registry import find_endpoint
from stepwire.wire._codes import Op

FRAME = struct.Struct("<IHHQQQ")
TABLES, MESSAGES = 1, 2


def sleep_on(wanted: dict[Link, bool], seconds: float) -> None:
    """`wanted` maps each stream to whether it has bytes to write."""
    poll = select.poll()
    for stream, writing in wanted.items():
        events = stream.events(writing)
        poll.register(stream.fd, events)
        seconds = seconds if events else 0
    poll.poll(seconds * 1000)
    for stream in wanted:
        stream.woke()


def frame(op: int, body: object = b"", request: int = 1, table: int = 0, tag: int = 0) -> bytes:
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return FRAME.pack(len(body), op, 0, request, table, tag) + body


def hello_body(service: int = TABLES, version: int = 6) -> bytes:
    return struct.pack("<8sII", b"stepwire", version, service)


def proof_body(
    channel: int | None = None, hmac: bytes = bytes(32), nonce: bytes = bytes(32)
) -> bytes:
    """The default channel is a new random one."""
    channel = 1 + secrets.randbits(62) if channel is None else channel
    return struct.pack("<32sQ32s", hmac, channel, nonce)


def directory(table: int, keys: bytes, rate: float = 0) -> bytes:
    """A directory of one table, and then the keys. In a session, `table` is a position."""
    return struct.pack("<QQIf", 1, table, len(keys) // 8, rate) + keys


def pull_frame(table: int, keys: bytes, request: int = 1, initial: bool = False) -> bytes:
    body = directory(table, keys)
    return FRAME.pack(len(body), Op.PULL, initial, request, 0, 0) + body


class RawPeer:
    """A client written from docs/internals/protocol.md, without the product's codec."""

    table = 0
    """The id of a table, for the tests that set it."""

    def __init__(self, url: str, hello: bool = True, channel: int | None = None) -> None:
        self.stream = find_endpoint(url).dial(PATIENCE)
        self._requests = 0
        if hello:
            assert self.ask(Op.HELLO, hello_body())[0] == 0
            assert self.ask(Op.PROOF, proof_body(channel))[0] == 0

    def close(self) -> None:
        self.stream.close()

    def write(self, data: bytes) -> None:
        while data := data[self.stream.write(data) :]:
            sleep_on({self.stream: True}, 0.1)

    def read(self, size: int) -> bytes:
        data, deadline = b"", time.monotonic() + PATIENCE
        while len(data := data + (self.stream.read(size - len(data)) if size else b"")) < size:
            assert time.monotonic() < deadline
            sleep_on({self.stream: False}, 0.1)
        return data

    def reply(self) -> tuple[int, int, bytes]:
        length, _, status, request, _, _ = FRAME.unpack(self.read(FRAME.size))
        return request, status, self.read(length)

    def ask(self, op: int, body: object = b"", **fields: int) -> tuple[int, bytes]:
        self._requests += 1
        self.write(frame(op, body, self._requests, **fields))
        request, status, reply = self.reply()
        assert request == self._requests or op in (Op.HELLO, Op.PROOF)
        return status, reply

    def wait_for_the_end(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self.read(1)


class Relay(threading.Thread):
    """Carries one connection at a time to a server, over the same transport, and can cut it."""

    def __init__(self, upstream: str) -> None:
        super().__init__(daemon=True)
        self._upstream = find_endpoint(upstream)
        url = fresh_url(upstream)
        self._listener = find_endpoint(url).listen(None)
        self.url = url_to_dial(url, self._listener.url)
        self.carried = {"up": 0, "down": 0}
        self.cuts = 0
        self._cut_at: dict[str, int] = {}
        self._stopping = False
        self.start()

    def cut_after(self, direction: str, count: int) -> None:
        """Lets `count` more bytes through in that direction, then ends both connections."""
        self._cut_at = {direction: self.carried[direction] + count}

    def close(self) -> None:
        self._stopping = True
        self.join()
        self._listener.close()

    def run(self) -> None:
        while not self._stopping:
            if select.select([self._listener], [], [], 0.05)[0] and (
                near := self._listener.accept()
            ):
                with (
                    contextlib.closing(near),
                    contextlib.suppress(OSError),
                    contextlib.closing(self._upstream.dial(PATIENCE)) as far,
                ):
                    self._carry(near, far)

    def _carry(self, near: Link, far: Link) -> None:
        waiting = {"up": b"", "down": b""}
        while not self._stopping:
            for direction, source, target in (("up", near, far), ("down", far, near)):
                data = waiting[direction] or source.read(1 << 16)
                allowed = self._cut_at.get(direction, 2**62) - self.carried[direction]
                before = self.carried[direction]
                self.carried[direction] += min(allowed, len(data))  # The peer may answer at once.
                sent = target.write(data[:allowed]) if data and allowed else 0
                self.carried[direction] = before + sent
                waiting[direction] = data[sent:]
                if data and sent == allowed:
                    self._cut_at, self.cuts = {}, self.cuts + 1
                    return
            sleep_on({far: bool(waiting["up"]), near: bool(waiting["down"])}, 0.05)
