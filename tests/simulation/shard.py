"""A real server with no threads: its loop and its workers run only when the world says so."""

import os
import select
import socket
from concurrent.futures import Executor, Future

from stepwire.server._core import Core
from stepwire.server._limits import Limits
from stepwire.store._native import NativeStorage
from stepwire.transports._link import Link
from stepwire.transports._socket_stream import SocketStream

LIMITS = Limits()


class Workers(Executor):
    """Runs each task later, unless the server has crashed by then."""

    def __init__(self, shard):
        self.shard, self.alive = shard, True

    def submit(self, work):
        outcome = Future()

        def run():
            if self.alive:
                outcome.set_result(work())
                self.shard.serve()

        self.shard.world.soon(run, slowness=5)
        return outcome


class Shard:
    def __init__(self, world, number, path):
        self.world, self.number, self.path = world, number, path
        self.running = self.tears = False
        self.wires = []
        self._state = None  # What a recovery must give, where that is known.
        self.start()

    def start(self):
        self._workers, self._poll = Workers(self), select.poll()
        self._core = core = Core(
            NativeStorage(None),
            LIMITS,
            workers=self._workers,
            filers=self._workers,
            handlers={},
            data_dir=self.path,
        )
        self.catalog, self._loop, self._durability = core.catalog, core.loop, core.durability
        self.running = True
        self._durability.open()
        assert self._state in (None, self.state()), "a recovery changed rows or sessions"
        self.world.note("shard", self.number, "starts at", self.clocks())
        self.serve()

    def state(self):
        return [
            (table.id, table.steps.clock, table.store.digest(), table.steps.events())
            for table in self.catalog.tables
        ]

    def clocks(self):
        return {table.steps.name: table.steps.clock for table in self.catalog.tables}

    def table(self, name):
        return next(table for table in self.catalog.tables if table.steps.name == name)

    def accept(self, wire):
        near, far = socket.socketpair()
        self._loop.adopt(Link(SocketStream(far)))
        self._poll.register(near, select.POLLIN)
        self.wires.append(wire)
        return near

    def hang_up(self, wire):
        self.wires.remove(wire)
        self._poll.unregister(wire.socket)
        wire.end()
        self.serve()

    def serve(self):
        before = self._newest_log() if self.tears else None
        self._loop.serve_ready(self._core.dispatcher, self._core.control.dropped)
        assert self._durability.failure is None
        if before and (after := self._newest_log())[0] == before[0] and after[1] > before[1]:
            self._crash_while_appending(*before, after[1])
            return
        ready = {descriptor for descriptor, _ in self._poll.poll(0)}
        for wire in self.wires:
            if wire.socket.fileno() in ready:
                wire.collect()

    def fold(self):
        if not self._durability._folding:
            self.world.seen["fold"] += 1
            self._durability.fold()

    def pause(self):
        """As a digest or a save does."""
        self.world.seen["pause"] += 1
        self._core.holds.read(self.catalog.tables, lambda: None, lambda _: None)

    def crash(self):
        self.world.seen["crash while folding" if self._durability._folding else "crash"] += 1
        self.catalog.journal.writer = None
        for table in self.catalog.tables:
            if not table.steps.opened and table.steps.session:
                table.steps.recovered()  # A raw session must come back as failed.
        self._state = self.state()
        wires = self.wires.copy()
        self.stop()
        for wire in wires:
            wire.cut()
        self.world.soon(self.start, slowness=5)

    def stop(self):
        """Writes nothing more, as if it had been killed."""
        if self.running:
            self.running = self._workers.alive = self.tears = False
            self.catalog.journal.writer = None
            self._loop.close()
            self._durability.close()
            self.catalog.close()
            while self.wires:
                self.wires.pop().end()

    def _crash_while_appending(self, log, start, end):
        """No reply has gone out for what follows `start`, so any part of that may be missing."""
        self.world.seen["torn record"] += 1
        self.world.note("shard", self.number, "crashes while it appends")
        self.crash()
        self._state = None
        # Ids are random, and so are records' lengths, so the cut is placed by whole records first.
        data = log.read_bytes()
        starts = [at for at in range(start, end) if data.startswith(b"swlg", at)]
        index, share = self.world.rng.randrange(len(starts)), self.world.rng.random()
        length = [*starts, end][index + 1] - starts[index]
        os.truncate(log, starts[index] + int(share * length))

    def _newest_log(self):
        log = max(self.path.glob("log-*"))
        return log, log.stat().st_size
