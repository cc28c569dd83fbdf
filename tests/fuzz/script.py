"""Servers that say what an input tells them to, and the recording of real ones' replies.

They have no threads: a request is answered as it is written. So no reply is ever merely late.
"""

import contextlib
import os
import socket
import struct
from collections import defaultdict, deque
from select import POLLIN
from types import SimpleNamespace

from stepwire.transports.plugins._adapter import link_over
from stepwire.wire._codes import Code, Op
from tests.fuzz import pieces
from tests.pins.conversation import Frame
from tests.simulation.wire import FRAME

PULLS = (Op.PULL, Op.PULL_SESSION)
# A reply's head: flags, its shard, the operation that it answers, its status, how far its request
# id is below the right one, and how many bytes its body lacks. Nothing follows one that lacks some.
HEAD = "<BBBHBI"
MORE = 1  # The next reply to this operation follows at once.
LATER = 2  # It is overtaken by the answer to the next request.
LAST = 4  # The connection ends.
EVERY_CHUNK = 8  # It does not wait for a step's last chunk.
# What a server does while the client waits, and it has nothing to say.
HANG_UP, KEEP_SILENT, REPEAT = range(3)


def reply(shard, op, body, flags=0, status=0, back=0, lacking=0):
    return struct.pack(HEAD, flags, shard, op, status, back, lacking) + body


def _is_last_chunk(request):
    if request.op != Op.STEP:
        return True
    chunk, chunks = struct.unpack_from("<II", request.body, 32)
    return chunk == chunks - 1


class Script:
    """`read_bytes` is the most that arrives at a time."""

    def __init__(self, parts, shards, idle=HANG_UP, read_bytes=1 << 20):
        self.shards, self.idle, self.read_bytes = shards, idle, read_bytes
        self.urls = [f"tcp://{shard}" for shard in range(shards)]
        self.last_rows = {}  # What each shard has sent for its last pull.
        self._replies = defaultdict(deque)
        for flags, shard, op, *rest in pieces.heads(HEAD, parts):
            self._replies[shard % shards, op].append((flags, *rest))

    def find_endpoint(self, url):
        shard = self.urls.index(url)
        return SimpleNamespace(dial=lambda _: link_over(_Connection(self, shard), "script"))

    def answer(self, connection, request):
        waiting = self._replies[connection.shard, request.op]
        if not waiting and self.idle == HANG_UP:
            waiting.append((0, Code.UNSUPPORTED, 0, 0, b"the script has ended"))
        while waiting and (waiting[0][0] & EVERY_CHUNK or _is_last_chunk(request)):
            flags, *rest = waiting.popleft()
            yield flags, *rest
            if not flags & MORE:
                return


class Recorder(Script):
    """Passes each request to a real server. `parts` then has a script that says the same."""

    def __init__(self, servers):
        super().__init__([], len(servers))
        self.parts, self._sockets = [], contextlib.ExitStack()
        self._upstream = [
            self._sockets.enter_context(
                socket.create_connection(("127.0.0.1", server.urls[0].rpartition(":")[2]), 60)
            )
            for server in servers
        ]

    def close(self):
        self._sockets.close()

    def answer(self, connection, request):
        upstream = self._upstream[connection.shard]
        upstream.sendall(request.header() + request.body)
        if _is_last_chunk(request):
            _, op, status, *_, body = Frame.receive("server", upstream)
            self.parts.append(reply(connection.shard, op, body, status=status))
            yield 0, status, 0, 0, body


class _Connection:
    """The stream of a plug-in."""

    def __init__(self, script, shard):
        self.shard, self._script = shard, script
        self._requests, self._replies, self._last = bytearray(), bytearray(), b""
        self._overtaken, self._rows = [], defaultdict(bytearray)
        self._ended = self._pause = False
        self._fd = os.eventfd(0)

    def write(self, data):
        self._requests += data
        while len(self._requests) >= FRAME.size:
            length, *fields = FRAME.unpack_from(self._requests)
            if len(self._requests) < (end := FRAME.size + length):
                break
            request = Frame("client", *fields, bytes(self._requests[FRAME.size : end]))
            del self._requests[:end]
            self._answer(request)
        return len(data)

    def _answer(self, request):
        if request.op in PULLS:
            self._script.last_rows[self.shard] = self._rows[request.request]
        if not request.request and request.op not in (Op.HELLO, Op.PROOF):
            return
        earlier, self._overtaken = self._overtaken, []
        for answer in self._script.answer(self, request):
            if answer[0] & LATER:
                self._overtaken.append((request, *answer))
            else:
                self._send(request, *answer)
        for answer in earlier:
            self._send(*answer)

    def _send(self, request, flags, status, back, lacking, body):
        if not self._ended:
            number = (request.request - back) % 2**64
            length = min(len(body) + lacking, 2**32 - 1)
            self._last = FRAME.pack(length, request.op, status, number, 0, 0) + body
            self._replies += self._last
            self._rows[number] += body
            self._ended = bool(flags & LAST or lacking)

    def read(self, room):
        if self._pause:  # So that the client must put a frame down, and take it up again.
            self._pause = False
            return None
        if not self._replies and self._script.idle == REPEAT and not self._ended:
            self._send_again()
        if not self._replies:
            return b"" if self._script.idle == HANG_UP else None
        data = bytes(self._replies[: min(room, self._script.read_bytes)])
        del self._replies[: len(data)]
        self._pause = len(data) == self._script.read_bytes
        return data

    def _send_again(self):
        if self._last:
            self._replies += self._last
            self._rows[FRAME.unpack_from(self._last)[3]] += self._last[FRAME.size :]

    def events(self, writing):
        is_silent = self._script.idle == KEEP_SILENT and not self._replies
        return POLLIN if is_silent else 0

    def fileno(self):
        return self._fd

    def close(self):
        os.close(self._fd)

    abandon = close
