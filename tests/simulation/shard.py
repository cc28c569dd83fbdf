"""A real server with no threads: its loop and its workers run only when the world says so."""

import itertools
import os
import select
import shutil
import socket
from concurrent.futures import Executor, Future
from unittest import mock

from stepwire.log._records import records
from stepwire.server._core import Core
from stepwire.server.journal import _losses
from stepwire.server.net._limits import Limits
from stepwire.server.shard._journal import Journal
from stepwire.store._native import NativeStorage
from stepwire.transports._links import Link
from tests.simulation.state import differences, rebuilt_from, state_of

LIMITS = Limits()


class IncompleteJournal(AssertionError):
    pass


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
    def __init__(self, world, number, path, max_memory=None):
        self.world, self.number, self.path = world, number, path
        self._max_memory = max_memory
        # With a channel for each connection, late copies arrive too, which is harder on a server.
        self._channels = itertools.count(1)
        self.running = self.tears = False
        self.wires, self.states_at_sets = [], []
        self.identity, self._boots, self._accepts_loss, self._synced = str(number), 0, False, None
        self.start()

    def start(self):
        with mock.patch.object(_losses, "boot_id", return_value=str(self._boots)):
            self._start()
        self._accepts_loss = False

    def _start(self):
        self._workers, self._poll = Workers(self), select.poll()
        self._core = core = Core(
            NativeStorage(self._max_memory),
            LIMITS,
            workers=self._workers,
            handlers={},
            data_dir=self.path,
            accept_loss=self._accepts_loss,
        )
        self.catalog, self._loop, self._durability = core.shard.catalog, core.loop, core.durability
        self.running, self.steps_taken = True, 0
        self._durability.open()
        self.world.note("shard", self.number, "starts at", self.clocks())
        self.serve()

    def check_journal(self):
        """A shard that is rebuilt from the journal must equal the live one in every field."""
        self.world.seen["journal checked"] += 1
        self.world.seen["journal checked in a load"] += bool(self.catalog.loads)
        if found := list(differences(state_of(self._core.shard), rebuilt_from(self.path))):
            raise IncompleteJournal("\n".join(found))

    def clocks(self):
        return {table.steps.name: table.steps.clock for table in self.catalog.tables}

    def is_frozen(self):
        return self.running and any(
            table.steps.repair_state.frozen for table in self.catalog.tables
        )

    def unclosed_ranks(self):
        tables = self.catalog.tables if self.running else ()
        live = [table.steps for table in tables if table.steps.session]
        return {r for steps in live for r in range(steps.world) if not steps.seat(r).closed}

    def table(self, name):
        return next(table for table in self.catalog.tables if table.steps.name == name)

    def accept(self, wire):
        near, far = socket.socketpair()
        self._loop.adopt(Link.over_socket(far, next(self._channels)))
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
        self._loop.serve_ready()
        steps = max([0, *self.clocks().values()])
        self.world.seen["undo"] += steps < self.steps_taken
        self.steps_taken = steps
        assert self._durability.failure is None
        if before and (after := self._newest_log())[0] == before[0] and after[1] > before[1]:
            self._crash_while_appending(*before, after[1])
            return
        ready = {descriptor for descriptor, _ in self._poll.poll(0)}
        for wire in self.wires:
            if wire.socket.fileno() in ready:
                wire.collect()

    def compact(self):
        if not self._durability._is_compacting and not self.catalog.loads:
            self.world.seen["compaction"] += 1
            self._durability.compact()

    def pause(self):
        """As a save does, for a round trip or at the bound of its copies."""
        core, tables = self._core, self.catalog.tables

        def resume():
            if self.running and self._core is core:
                core.barrier.unblock(tables)
                self.serve()

        self.world.seen["pause"] += 1
        core.barrier.block(tables)
        self.world.soon(resume, slowness=5)

    def crash(self):
        self.world.seen[
            "crash while compacting" if self._durability._is_compacting else "crash"
        ] += 1
        self.check_journal()
        wires = self.wires.copy()
        self.stop()
        for wire in wires:
            wire.cut()
        self.world.soon(self.start, slowness=5)

    def wipe(self):
        """The server comes back without its data."""
        self.crash()
        shutil.rmtree(self.path)
        self.identity, self._synced = self.identity + "'", None

    def note_synced(self):
        self._synced = self._newest_log()

    def lose_tail(self, accepts_loss):
        """The machine stops, and some of the last records have not reached its disk."""
        self.crash()
        log, size = self._newest_log()
        first = self._synced[1] if self._synced and self._synced[0] == log else 1
        # A log gets its name only once it has its first record and the undo records.
        ends = [
            r.start for r in records(log) if r.start >= first and b"UndoPart" not in r.body[:32]
        ]
        os.truncate(log, self.world.rng.choice([*ends[-12:], size]))
        self._boots, self._accepts_loss = self._boots + 1, accepts_loss

    def stop(self):
        """Writes nothing more, as if it had been killed."""
        if self.running:
            self.running = self._workers.alive = self.tears = False
            self._core.shard._step_writer.journal = Journal()
            self._loop.close()
            self._core.tasks.abandon()
            self._durability.close()
            self.catalog.close()
            while self.wires:
                self.wires.pop().end()

    def _crash_while_appending(self, log, start, end):
        """No reply has gone out for what follows `start`, so any part of that may be missing."""
        self.world.seen["torn record"] += 1
        self.world.note("shard", self.number, "crashes while it appends")
        self.crash()
        # Ids are random, and so are records' lengths, so the cut is placed by whole records first.
        data = log.read_bytes()
        starts = [at for at in range(start, end) if data.startswith(b"swlg", at)]
        index, share = self.world.rng.randrange(len(starts)), self.world.rng.random()
        length = [*starts, end][index + 1] - starts[index]
        os.truncate(log, starts[index] + int(share * length))

    def _newest_log(self):
        log = max(self.path.glob("log-*"))
        return log, log.stat().st_size
