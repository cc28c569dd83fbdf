"""A whole parameter server with its own loop, on stepwire's messages and coordinator.

    python server.py shm://own         # Or any other URL, a plug-in's too.
    python train.py shm://own 0 2 &  python train.py shm://own 1 2

It is the twin of server.cpp, which describes their protocol. Its rows are in a local:// table.
"""

import contextlib
import dataclasses
import selectors
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import stepwire as sw
from stepwire.coordinator import Coordinator
from stepwire.transports import Connection, MessageListener, listen
from stepwire.wire import Header, Kind, pack, unpack

PULL, COMMIT, DIGEST = (operation.to_bytes(8, "little") for operation in range(3))
TABLE, DIM = "items", 16
NUMBER = struct.Struct("<q")


@dataclasses.dataclass(eq=False)
class Peer:
    connection: Connection
    last: Header | None = None
    """The header of its latest payload, until it closes its session."""
    is_parked: bool = False
    """Whether its reply waits for that header's step to commit."""

    def reply(self, body: Any, status: int = 0) -> None:
        # The loop waits for no peer. What the transport cannot take yet goes out in later calls.
        with contextlib.suppress(sw.StepTimeout):
            self.connection.send([NUMBER.pack(status), body], timeout=0)


class Server:
    def __init__(self, listener: MessageListener, rows: sw.Client) -> None:
        self.listener, self.coordinator = listener, Coordinator(self.apply)
        self.table = rows.table(TABLE, DIM, optimizer=sw.Adam())
        self.steps = self.table.session()
        self.applied_steps: dict[int, int] = {}  # For each session.
        self.peers: list[Peer] = []
        self.selector = selectors.DefaultSelector()
        self.selector.register(listener, selectors.EVENT_READ)

    def run_once(self) -> None:
        for key, _ in self.selector.select():
            if key.data is None:
                self.peers.append(peer := Peer(self.listener.accept()))
                self.selector.register(peer.connection, selectors.EVENT_READ, peer)
            else:
                self.serve(key.data, self.answer)
        for peer in [peer for peer in self.peers if peer.is_parked]:
            self.serve(peer, self.unpark)

    def serve(self, peer: Peer, work: Callable[[Peer], None]) -> None:
        """A refusal goes to the peer. One that cannot be told is dropped, and its session fails."""
        try:
            try:
                work(peer)
            except sw.StepTimeout:
                return  # Only a part of its request has come.
            except (sw.StepwireError, ValueError) as refusal:
                if getattr(refusal, "code", None) == "closed":
                    raise
                peer.is_parked = False
                peer.reply(str(refusal).encode(), status=1)
        except sw.StepwireError:
            self.selector.unregister(peer.connection)
            self.peers.remove(peer)
            peer.connection.close(timeout=0)
            if peer.last is not None:
                with contextlib.suppress(sw.StepwireError):
                    self.ask(peer.last, Kind.ABORT)

    def answer(self, peer: Peer) -> None:
        request = memoryview(peer.connection.receive(timeout=0))
        operation, body = bytes(request[:8]), request[8:]
        if operation == COMMIT:
            self.commit(peer, body)
        elif operation == DIGEST:
            peer.reply(self.table.digest().encode())
        elif operation == PULL:
            peer.reply(self.table.pull(np.frombuffer(body, np.uint64)))
        else:
            raise ValueError("expected a pull, a commit or a digest")

    def commit(self, peer: Peer, payload: memoryview) -> None:
        header = unpack(payload)[0]
        if header.dim != DIM:
            raise ValueError(f"the dim must be {DIM}")
        committed = self.coordinator.exchange(TABLE, payload)
        # The coordinator does not call apply() for a step with no keys, but Adam must count it.
        if committed == self.applied_steps.get(header.session, 0):
            self.apply(TABLE, [], np.empty((0, DIM), np.float32), header)
        peer.last = None if header.kind == Kind.CLOSE else header
        is_last_chunk = header.kind == Kind.SUBMIT and header.chunk + 1 == header.chunks
        peer.is_parked = is_last_chunk and committed < header.step
        if not peer.is_parked:
            peer.reply(NUMBER.pack(committed))

    def apply(self, table: str, keys: Any, grads: Any, header: Header) -> None:
        self.steps.commit(keys, grads, lr=header.learning_rate)
        self.applied_steps[header.session] = header.step + 1

    def unpark(self, peer: Peer) -> None:
        assert peer.last is not None
        if (committed := self.ask(peer.last, Kind.QUERY)) >= peer.last.step:
            peer.is_parked = False
            peer.reply(NUMBER.pack(committed))

    def ask(self, like: Header, kind: Kind) -> int:
        return self.coordinator.exchange(TABLE, pack(dataclasses.replace(like, kind=kind, rows=0)))


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("give the URL to listen on, such as shm://own")
    with listen(sys.argv[1]) as listener, sw.connect("local://") as rows:
        server = Server(listener, rows)
        print("listening on", listener.url, flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                server.run_once()


if __name__ == "__main__":
    main()
