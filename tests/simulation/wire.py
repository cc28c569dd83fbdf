"""One connection. Its bytes keep their order, but come late, in pieces, twice, or never."""

import socket
import struct
from collections import deque

from stepwire.transports._links import Link
from stepwire.wire._codes import Code, Op

FRAME = struct.Struct("<IHHQQQ")


def frame(op, body, request, table, tag, status=0):
    return FRAME.pack(len(body), op, status, request, table, tag) + body


def _take_frames(received):
    while len(received) >= FRAME.size:
        if len(received) < (end := FRAME.size + FRAME.unpack_from(received)[0]):
            return
        yield bytes(received[:end])
        del received[:end]


class Wire:
    """After a cut the client hears nothing, while the server may go on reading for a long time."""

    def __init__(self, process, shard):
        self.process, self.world, self.shard = process, process.world, shard
        self.is_cut = self.ended = False
        self.is_late = False  # The next request will take as long as many steps.
        self._up, self._down = deque(), deque()
        self._requests, self._replies = bytearray(), bytearray()
        self._rising = self._falling = False
        self._slowness = self.world.rng.choice([0.2, 1, 1, 4])
        self._client, far = socket.socketpair()
        self._client.setblocking(False)
        self.link = Link.over_socket(far)
        self.socket = shard.accept(self)

    def take_requests(self):
        """Sends on what the client has written, and returns how many bytes that is."""
        if self.is_cut:
            return 0
        try:
            self._requests += (written := self._client.recv(1 << 18))
        except BlockingIOError:
            return 0
        except ConnectionResetError:
            written = b""
        for data in _take_frames(self._requests):
            _, op, _, request, _, _ = FRAME.unpack_from(data)
            self._note("request", request, Op(op).name, "to")
            self._up.append((data, True))
            if op == Op.STEP and self.world.chance(0.03):
                self.world.seen["doubled frame"] += 1
                self._up.append((data, True))
        self._rise()
        if not written:
            self.cut()
        return len(written)

    def cut(self):
        if self.is_cut:
            return
        self.is_cut = True
        self._slowness = self.world.rng.choice([0.2, 1, 20])
        for _ in range(self.world.rng.randint(0, len(self._up))):
            self.world.seen["dropped frame"] += 1
            self._up.pop()
        self.world.seen["dropped reply"] += len(self._down)
        self._up.append((None, False))
        self._rise()
        self._client.close()
        self.process.news.wake_all()

    def end(self):
        self.ended = True
        self.socket.close()

    def free(self):
        self._client.close()
        self.link.close()

    def collect(self):
        received = self.socket.recv(1 << 18)
        assert received, "the server dropped a connection"
        self._replies += received
        self._down.extend(_take_frames(self._replies))
        self._fall()

    def _note(self, *words):
        self.world.note(self.process.name, *words, "shard", self.shard.number)

    def _rise(self):
        if self._up and not self._rising and not self.ended:
            self._rising = True
            slowness, self.is_late = 150 if self.is_late else self._slowness, False
            self.world.soon(self._arrive, slowness)

    def _arrive(self):
        self._rising = False
        if self.ended:
            return
        data, whole = self._up.popleft()
        if data is None:
            self.shard.hang_up(self)
            return
        self.world.seen["late frame"] += self.is_cut
        if whole:
            _, op, _, request, _, _ = FRAME.unpack_from(data)
            self._note("request", request, "reaches")
            self.world.seen["open"] += op == Op.OPEN
            data = self.process.job.tamper(self.shard, data)
            if self.world.chance(0.05):
                at = 1 + int(self.world.rng.random() * (len(data) - 1))
                data, rest = data[:at], data[at:]
                self._up.appendleft((rest, False))
        self.socket.sendall(data)
        self.shard.serve()
        self._rise()

    def _fall(self):
        if self._down and not self._falling and not self.is_cut:
            self._falling = True
            self.world.soon(self._answer, self._slowness)

    def _answer(self):
        self._falling = False
        self.take_requests()  # The client may have hung up.
        if not self.is_cut:
            _, _, status, request, _, _ = FRAME.unpack_from(data := self._down.popleft())
            self._note("reply", request, Code(status).name, "from")
            self.world.seen["send again"] += status == Code.SEND_AGAIN
            self._client.sendall(data)
            self.process.news.wake_all()
            self._fall()
