"""Both sides of the hello. The first piece has flags; each later one is a frame from the peer."""

import socket

from stepwire import StepwireError
from stepwire.transports._handshake import answer_hello, say_hello
from stepwire.transports._link import Link
from stepwire.transports._socket_stream import SocketStream
from stepwire.wire._codes import Op
from stepwire.wire._messages import Welcome
from tests.fuzz import pieces
from tests.simulation.wire import frame

AS_CLIENT, WITH_TOKEN = 1, 2
RAW, IN_HALVES = 1, 2


def _answer(link, token, peer, arrivals):
    conversation = answer_hello(link, token, lambda: Welcome("server", 1 << 10, 1 << 16))
    for arrival in [*arrivals, None]:
        peer.shutdown(socket.SHUT_WR) if arrival is None else peer.sendall(arrival)
        for _ in range(3):
            if next(conversation, "admitted"):
                assert token is None, "a stranger got in without the token"
                return
    raise AssertionError("the server waits for a peer that has gone")


def _say(link, token, peer, arrivals):
    peer.sendall(b"".join(arrivals))
    peer.shutdown(socket.SHUT_WR)
    assert say_hello(link, token, 30).chunk_bytes > 0


def run(data, folder):
    first, *rest = pieces.split(data)
    side, arrivals = sum(first[:1]), []
    for flags, op, status, body in pieces.heads("BBB", rest):
        sent = body if flags & RAW else frame(op, body, 0, 0, 0, status)
        middle = len(sent) // 2
        arrivals += [sent[:middle], sent[middle:]] if flags & IN_HALVES else [sent]
    peer, ours = socket.socketpair()
    with peer, ours:
        converse = _say if side & AS_CLIENT else _answer
        try:
            token = b"token" if side & WITH_TOKEN else None
            converse(Link(SocketStream(ours)), token, peer, arrivals)
        except (StepwireError, ConnectionError) as refusal:
            str(refusal).encode()
            return False
    return True


def seeds(folder):
    def conversation(side, hello, proof):
        yield pieces.join(
            [bytes([side]), bytes([0, Op.HELLO, 0]) + hello, bytes([0, Op.PROOF, 0]) + proof]
        )
        whole = frame(Op.HELLO, hello, 0, 0, 0) + frame(Op.PROOF, proof, 0, 0, 0)
        yield pieces.join([bytes([side]), bytes([RAW | IN_HALVES, 0, 0]) + whole])

    yield from conversation(0, pieces.json(versions=[1, 2]), pieces.json(proof="0f"))
    yield from conversation(
        AS_CLIENT | WITH_TOKEN,
        pieces.json(version=1, nonce="0f"),
        pieces.json(server="a", chunk_bytes=1000, frame_bytes=70000),
    )
