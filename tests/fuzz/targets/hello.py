"""Both sides of the hello. The first piece has flags; each later one is a frame from the peer.

Without the token, nobody may get in, or pass for the server.
"""

import contextlib
import socket
import struct
from types import SimpleNamespace

from stepwire import Limits, StepwireError
from stepwire.testing._peers import hello_body, proof_body
from stepwire.transports._links import Link
from stepwire.transports.hello._hello import Acceptor, say_hello
from stepwire.transports.plugins._adapter import listener_over
from stepwire.wire._codes import Op
from stepwire.wire._messages import Welcome
from tests.fuzz import pieces
from tests.simulation.wire import frame
from tests.support.streams import SocketStream

AS_CLIENT, WITH_TOKEN = 1, 2
RAW, IN_HALVES = 1, 2


def _answer(ours, token, peer, arrivals):
    doorbell, ringer = socket.socketpair()
    waiting = [SocketStream(ours)]
    plugin = SimpleNamespace(url="", private=True, fileno=doorbell.fileno, close=doorbell.close)
    plugin.accept = lambda: waiting.pop() if doorbell.recv(1) else None
    with ringer, contextlib.closing(listener_over(plugin, "fuzz")) as listener:
        welcome = Welcome("5e" * 16, 1 << 10, 1 << 16)
        with contextlib.closing(
            Acceptor.for_tables([listener], token, welcome, Limits(), insecure=True)
        ) as acceptor:
            ringer.send(b"!")
            for arrival in [*arrivals, None]:
                peer.shutdown(socket.SHUT_WR) if arrival is None else peer.sendall(arrival)
                for _ in range(3):
                    if link := acceptor.accept(0):
                        link.close()
                        assert token is None, "a stranger got in without the token"
                        return
                if ours.fileno() < 0:
                    raise ConnectionError("the server has refused the peer")
    raise AssertionError("the server waits for a peer that has gone")


def _say(ours, token, peer, arrivals):
    peer.sendall(b"".join(arrivals))
    peer.shutdown(socket.SHUT_WR)
    with contextlib.closing(Link.over_socket(ours)) as link:
        assert say_hello(link, token, 1, 30).chunk_bytes > 0
        assert token is None, "a stranger passed for the server without the token"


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
            converse(ours, token, peer, arrivals)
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

    yield from conversation(0, hello_body(), proof_body(7, nonce=b"\x0f" * 32))
    yield from conversation(
        AS_CLIENT,
        struct.pack("<8sI32s", b"stepwire", 6, b"\x0f" * 32),
        struct.pack("<16sII32x", b"\x5e" * 16, 1000, 70000),
    )
