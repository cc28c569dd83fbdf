"""A client's whole conversation with a server: how it is recorded, and played back from one side.

`python -m tests.pins.conversation FILE` records it. Frames are read here as the protocol gives
them, without the product's codec.
"""

import ast
import contextlib
import hmac
import re
import select
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import stepwire as sw
from stepwire.client.repairs import _repair
from stepwire.wire import Header, Kind, pack
from stepwire.wire._codes import Op

TOKEN = "open sesame"
PATIENCE = 60
HEADER = struct.Struct("<IHHQQQ")
# Where a body that is not JSON has values that are drawn at random.
SPANS = {
    ("server", Op.HELLO): [slice(12, 44)],  # The nonce.
    ("client", Op.PROOF): [slice(32, 40), slice(40, 72)],  # The channel and the nonce.
    ("server", Op.PROOF): [slice(0, 16)],  # The server's id.
    ("client", Op.PULL): [slice(8, 16)],  # The id of the only table.
    **{
        ("client", op): [slice(0, 8)]  # The session's id.
        for op in (Op.EXCHANGE, Op.PULL_SESSION, Op.STEP)
    },
}
# The values of that kind in JSON.
IDENTITY = re.compile(
    rb'(?<=")(table":|id":|client":|session":|series":|stamp":|model":|history":|others":\[)'
    rb"([1-9][0-9]*)"
)


def serve():
    limits = sw.Limits(chunk_bytes=128, frame_bytes=1 << 20)  # Three rows to a chunk.
    return sw.Server(
        "tcp://127.0.0.1:0", token=TOKEN, limits=limits, handlers={"shout": bytes.upper}
    )


@mock.patch.object(_repair, "_random", SimpleNamespace(getrandbits=lambda _: 7))  # For an epoch.
def converse(url):
    """What the client does, and what it must make of the answers."""
    keys = np.array([1, 2, 3, 2**40, -1, 2, 7])
    with sw.connect(url, PATIENCE, token=TOKEN) as client:
        with pytest.raises(sw.StepwireError, match=r"\[unknown_table\]"):
            client.table("items")
        table = client.table("items", 4, optimizer=sw.SGD(lr=0.5), initializer=sw.Constant(1.0))

        with table.session(rank=0, world=1, job="first") as session:
            assert session.pull(keys).tolist() == [[1] * 4] * 7
            assert session.commit(keys, np.arange(28.0).reshape(7, 4)) == 0
            assert session.pull([2]).tolist() == [[-11, -12, -13, -14]]
            assert session.commit([], np.empty((0, 4)), lr=0.25) == 1

        with pytest.raises(sw.SessionFailed, match=r"\[not_finite\]"), table.session() as session:
            session.commit([5, 5], np.full((2, 4), 3e38))  # Only the server sees the sum.

        with table.session(mode=sw.Async()) as session:
            assert session.submit([1], [[2.0] * 4]).wait() == 0

        raw = {"session": 9, "dim": 4, "learning_rate": 1.0}
        assert client.exchange("items", pack(Header(**raw), [3], [[1.0] * 4])) == 0
        assert client.exchange("items", pack(Header(**raw, kind=Kind.CLOSE))) == 0

        table.assign([8], [[8.0] * 4])
        table.delete([7])
        assert table.pull([8, 7], missing="zeros").tolist() == [[8] * 4, [0] * 4]
        assert table.pull([7], missing="initial").tolist() == [[1] * 4]
        assert client.call("shout", b"bye") == b"BYE"
        assert table.digest() == "fd7f8afb893ca50ddf5230d675da5ae6"

        users = client.table("users", 2, optimizer=sw.SGD(lr=1.0), initializer=sw.Zeros())
        with client.session([users, table]) as session:
            assert session.commit({"users": ([4], [[1, 2]]), "items": ([8], [[2] * 4])}) == 4
            assert session.commit({"users": ([4], [[1, 2]])}, lr={"users": 0.5}) == 5
            rows = session.pull({"users": [4], "items": [8]})
            assert (rows["users"].tolist(), rows["items"].tolist()) == ([[-1.5, -3]], [[7] * 4])
        rows = client.pull({"users": [4, 5]}, missing="zeros")
        assert rows["users"].tolist() == [[-1.5, -3], [0, 0]]

        with table.session(wire="bfloat16") as session:
            coming = session.prefetch([*range(20, 28), 8, 8], ahead=1)
            session.commit([8, 8], [[1.0] * 4, [1 + 2**-8] * 4])
            assert coming.wait().tolist() == [[1] * 4] * 8 + [[6] * 4] * 2


class Frame(NamedTuple):
    sender: str
    op: int
    status: int
    request: int
    table: int
    tag: int
    body: bytes

    @classmethod
    def receive(cls, sender, connection):
        """None at the end of the stream."""
        if not (header := receive_exactly(connection, HEADER.size)):
            return None
        length, *fields = HEADER.unpack(header)
        return cls(sender, *fields, receive_exactly(connection, length))

    def header(self):
        return HEADER.pack(len(self.body), *self[1:-1])

    def lines(self):
        is_text = re.fullmatch(rb"[ -~]+", self.body)
        body = repr(self.body) if is_text else self.body.hex(" ", -8)
        return f"{self.sender} {Op(self.op).name}\n  {self.header().hex(' ', -8)}\n  {body}".strip()


def receive_exactly(connection, size):
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data


def read_recording(path):
    frames = []
    for paragraph in path.read_text().split("\n\n")[1:]:
        title, header, *rest = (line.strip() for line in paragraph.splitlines())
        text = "".join(rest)
        body = ast.literal_eval(text) if text.startswith(("b'", 'b"')) else bytes.fromhex(text)
        length, *fields = HEADER.unpack(bytes.fromhex(header))
        assert length == len(body)
        frames.append(Frame(title.split()[0], *fields, body))
    return frames


class Identities:
    """What each nonce and id of the recording is in this run. Each is chosen once, and stays."""

    def __init__(self):
        self._now = {}
        self._recorded_nonces = self._nonces = b""

    @staticmethod
    def _of(frame):
        """The frame's identities, in order. Request ids are apart, as they are small numbers."""
        found = [("request", frame.request), ("id", frame.table), ("id", frame.tag)]
        if spans := SPANS.get((frame.sender, frame.op)):
            return found + [("id", int.from_bytes(frame.body[span], "little")) for span in spans]
        return found + [("id", int(value)) for _, value in IDENTITY.findall(frame.body)]

    def learn(self, recorded, actual):
        for (kind, then), (_, now) in zip(self._of(recorded), self._of(actual), strict=False):
            if then and now and (kind, then) not in self._now:
                taken = [each for key, each in self._now.items() if key[0] == kind]
                assert now not in taken, f"{now} is in use, and should be new"
                self._now[kind, then] = now

    def translate(self, recorded):
        """The recorded frame with this run's identities, and every other byte as it was."""
        values = (self._now.setdefault(key, key[1]) for key in self._of(recorded))
        request, table, tag = next(values), next(values), next(values)
        if spans := SPANS.get((recorded.sender, recorded.op)):
            body = bytearray(recorded.body)
            for span in spans:
                body[span] = next(values).to_bytes(span.stop - span.start, "little")
            if (recorded.sender, recorded.op) in (("server", Op.HELLO), ("client", Op.PROOF)):
                self._recorded_nonces += recorded.body[spans[-1]]
                self._nonces += body[spans[-1]]
            if recorded.op == Op.PROOF:  # A proof is not for its sender to choose.
                then = prove(recorded.sender, self._recorded_nonces)
                body = body.replace(then, prove(recorded.sender, self._nonces))
        else:
            body = IDENTITY.sub(lambda match: b"%s%d" % (match[1], next(values)), recorded.body)
        return recorded._replace(request=request, table=table, tag=tag, body=bytes(body))


def prove(sender, nonces):
    return hmac.digest(TOKEN.encode(), f"stepwire {sender} ".encode() + nonces, "sha256")


def play(frames, side, connection):
    """Sends what `side` sent, and checks that the peer says what the other side said."""
    identities = Identities()
    connection.settimeout(PATIENCE)
    for number, recorded in enumerate(frames):
        if recorded.sender == side:
            frame = identities.translate(recorded)
            connection.sendall(frame.header() + frame.body)
        else:
            actual = Frame.receive(recorded.sender, connection)
            assert actual, f"the peer hung up before frame {number}, {recorded}"
            identities.learn(recorded, actual)
            expected = identities.translate(recorded)
            assert actual == expected, f"frame {number} is\n{actual}\nand should be\n{expected}"
    if side == "client":
        connection.shutdown(socket.SHUT_WR)
    assert connection.recv(1) == b"", "the peer says more than was recorded"


def dial(server):
    return socket.create_connection(("127.0.0.1", int(server.urls[0].rpartition(":")[2])))


@contextlib.contextmanager
def answering_client():
    """Gives the connection that today's client makes, as it goes through the conversation."""
    with ThreadPoolExecutor(1) as thread, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        client = thread.submit(converse, f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        with listener.accept()[0] as connection:
            yield connection
        client.result()


def record():
    frames = []
    with serve() as server, dial(server) as upstream, answering_client() as downstream:
        ends = {downstream: ("client", upstream), upstream: ("server", downstream)}
        while True:
            [ready, *_], _, _ = select.select(list(ends), [], [], PATIENCE)
            sender, other = ends[ready]
            if not (frame := Frame.receive(sender, ready)):
                return frames
            frames.append(frame)
            other.sendall(frame.header() + frame.body)


if __name__ == "__main__":
    title = "The frames of conversation.py: the sender and operation, the header, and the body."
    Path(sys.argv[1]).write_text("\n\n".join([title, *(each.lines() for each in record())]) + "\n")
