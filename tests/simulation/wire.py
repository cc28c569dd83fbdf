"""One connection. Its bytes keep their order, but come late, in pieces, twice, or never."""

import struct
from collections import deque

from stepwire.wire._codes import Op

FRAME = struct.Struct("<IHHQQQ")


def frame(op, body, request, table, ticket, status=0):
    return FRAME.pack(len(body), op, status, request, table, ticket) + body


class Wire:
    """After a cut the client hears nothing, while the server may go on reading for a long time."""

    def __init__(self, world, shard, on_reply, on_cut, tamper):
        self.world, self.shard = world, shard
        self.is_cut = self.ended = False
        self._on_reply, self._on_cut, self._tamper = on_reply, on_cut, tamper
        self._up, self._down, self._received = deque(), deque(), b""
        self._rising = self._falling = False
        self._slowness = world.rng.choice([0.2, 1, 1, 4])
        self.socket = shard.accept(self)

    def send(self, data):
        self._up.append((data, True))
        if FRAME.unpack_from(data)[1] == Op.COMMIT and self.world.chance(0.03):
            self.world.seen["doubled frame"] += 1
            self._up.append((data, True))
        self._rise()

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
        self._on_cut()

    def end(self):
        self.ended = True
        self.socket.close()

    def collect(self):
        received = self.socket.recv(1 << 20)
        assert received, "the server dropped a connection"
        self._received += received
        while self._received:
            length, _, status, request, _, _ = FRAME.unpack_from(self._received)
            end = FRAME.size + length
            self._down.append((request, status, self._received[FRAME.size : end]))
            self._received = self._received[end:]
        self._fall()

    def _rise(self):
        if self._up and not self._rising and not self.ended:
            self._rising = True
            self.world.soon(self._arrive, self._slowness)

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
            data = self._tamper(self.shard, data)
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
        if not self.is_cut:
            self._on_reply(*self._down.popleft())
            self._fall()
