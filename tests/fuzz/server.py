"""The simulation's server, which has no threads, with connections that take any bytes."""

import contextlib
import socket
from concurrent.futures import Future
from unittest import mock

from stepwire import Limits
from stepwire.wire._codes import Code
from tests.simulation import shard
from tests.simulation.wire import FRAME
from tests.simulation.world import World

# A frame may ask for as much memory as this allows, and that must not look like a finding.
_LIMITS = Limits(frame_bytes=1 << 20)
_REPLY_BYTES_MAX = 1 << 20


@contextlib.contextmanager
def serving(path):
    """Recovers from `path` first, and frees everything if that fails."""
    server = _Server.__new__(_Server)
    server.refusals = []
    with mock.patch.object(shard, "LIMITS", _LIMITS):
        try:
            server.__init__(World(0), 0, path)
            yield server
        finally:
            server.stop()


class _Server(shard.Shard):
    def start(self):
        super().start()
        self._workers.submit = self._submit

    def _submit(self, work):
        """Here a worker may fail, as when a frame names a checkpoint that is not there."""
        outcome, workers = Future(), self._workers

        def run():
            if workers.alive:
                try:
                    outcome.set_result(work())
                except Exception as failure:
                    outcome.set_exception(failure)
                self.serve()

        self.world.soon(run)
        return outcome

    def finish_work(self):
        while self.world.advance():
            pass


class Peer:
    def __init__(self, server):
        self.ended, self._server = False, server
        self._received, self._total = b"", 0
        self.socket = server.accept(self)
        self.socket.setblocking(False)

    def send(self, data):
        """Reads the replies too. It hangs up once they get long, or the server has."""
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(data)
        before = None
        while before != self._total < _REPLY_BYTES_MAX:
            before = self._total
            self._server.serve()
        if self._total >= _REPLY_BYTES_MAX:
            self.hang_up()

    def hang_up(self):
        if not self.ended:
            self._server.hang_up(self)

    def collect(self):
        with contextlib.suppress(ConnectionError):
            self._received += (more := self.socket.recv(1 << 16, socket.MSG_DONTWAIT))
            self._total += len(more)
        while len(self._received) >= FRAME.size:
            length, op, status, *_ = FRAME.unpack_from(self._received)
            if len(self._received) < (end := FRAME.size + length):
                break
            body, self._received = self._received[FRAME.size : end], self._received[end:]
            if status:
                self._server.refusals.append(refusal := (op, Code(status), body.decode()))
                assert status not in (Code.INTERNAL, Code.OUT_OF_MEMORY), refusal

    def cut(self):
        pass

    def end(self):
        self.ended = True
        self.socket.close()
