"""One run: the shards, the ranks, and the faults that befall them."""

import itertools
import tempfile
from pathlib import Path

from stepwire.wire._codes import Op
from stepwire.wire._messages import Abort, Status, StatusRequest, decode, encode
from tests.simulation.plan import draw
from tests.simulation.process import Process
from tests.simulation.rank import Rank
from tests.simulation.raw_rank import RawRank
from tests.simulation.seat import find_table
from tests.simulation.shard import Shard
from tests.simulation.workloads import Counting, Training
from tests.simulation.world import World

EVENTS_MAX = 200_000  # Runs take a few thousand at most.


class Job:
    def __init__(self, seed):
        self.plan, self.world = draw(seed), World(seed)
        self.new_id = itertools.count(1).__next__
        kind = Training if self.plan.promises_bits else Counting
        self.workloads = [kind(self.plan, f"table {n}") for n in range(self.plan.tables)]
        rank = RawRank if self.plan.mode == "raw" else Rank
        self.ranks = [rank(self, number) for number in range(self.plan.world)]
        self.shards = []
        self.restarting = False

    def tamper(self, shard, frame):
        """Lets a test break the protocol, to see that the run notices."""
        return frame

    def run(self):
        # In memory, because a fold syncs its files.
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            try:
                for number in range(self.plan.shards):
                    self.shards.append(Shard(self.world, number, Path(folder, str(number))))
                self._play()
                self._check()
            except Exception as failure:
                failure.add_note(
                    f"{self.plan}\nReplay: python -m tests.simulation {self.plan.seed}"
                )
                raise
            finally:
                for shard in self.shards:
                    shard.stop()
        return self.world

    def _play(self):
        for rank in self.ranks:
            self.world.soon(rank.launch, slowness=self.world.rng.choice([1, 1, 30]))
        faults = list(self.plan.faults)
        for _ in range(EVENTS_MAX):
            if not self.world.advance():
                break
            if faults and self.world.chance(self.plan.fault_chance):
                getattr(self, f"_{faults.pop()}")()
        hanging = [rank.number for rank in self.ranks if not rank.finished]
        assert not hanging, f"ranks {hanging} never finish"

    def _check(self):
        # Otherwise a quick rank can spend both epochs in one session, and never join the next.
        if self.plan.mode == "sync" or self.plan.epochs == 1:
            sessions = [
                table.steps.session for each in self.shards for table in each.catalog.tables
            ]
            assert not any(sessions), "every rank has closed, and a session is still live"
        for workload in self.workloads:
            workload.check_end([shard.table(workload.name) for shard in self.shards])
        self.world.seen[f"{self.plan.mode}, {type(self.workloads[0]).__name__.lower()}"] += 1

    def _choose(self, fault, among):
        """A list of one victim, or of none."""
        if not among:
            return []
        self.world.note("fault:", fault, index := self.world.rng.randrange(len(among)))
        return [among[index]]

    def _choose_shard(self, fault):
        return self._choose(fault, [shard for shard in self.shards if shard.running])

    def _choose_rank(self, fault):
        ranks = [rank for rank in self.ranks if rank.processes and not rank.closing]
        return self._choose(fault, [] if self.restarting else ranks)

    def _cut(self):
        wires = [wire for shard in self.shards for wire in shard.wires if not wire.is_cut]
        for wire in self._choose("cut", wires):
            wire.cut()

    def _crash(self):
        for shard in self._choose_shard("crash"):
            shard.crash()

    def _tear(self):
        for shard in self._choose_shard("tear"):
            shard.tears = True

    def _fold(self):
        for shard in self._choose_shard("fold"):
            shard.fold()
            if self.world.chance(0.4):
                self.world.soon(lambda shard=shard: shard.running and shard.crash(), slowness=10)

    def _pause(self):
        for shard in self._choose_shard("pause"):
            shard.pause()

    def _takeover(self):
        """The old holder lives on, until it finds that it is fenced."""
        for rank in self._choose_rank("takeover"):
            self.world.seen["takeover"] += 1
            rank.launch()

    def _death(self):
        for rank in self._choose_rank("death"):
            self.world.seen["death"] += 1
            rank.processes[-1].die()
            rank.launch()

    def _abort(self):
        if not self.restarting and all(r.processes and not r.closing for r in self.ranks):
            self.world.seen["abort"] += 1
            self.restarting = True
            process = Process(self, "operator", None)
            process.run(self._restart(process))

    def _restart(self, process):
        for workload in self.workloads:
            ids = yield from find_table(process, workload)
            replies = yield process.call(Op.STATUS, [[encode(StatusRequest())]] * len(ids), ids)
            sessions = [decode(reply, Status).session for reply in replies]
            aborts = [[encode(Abort(each, "of a test"))] if each else [] for each in sessions]
            yield process.call(Op.ABORT, aborts, ids)
        yield
        earlier = [each for rank in self.ranks for each in rank.processes]
        for each in earlier:
            each.die()
        while not all(each.is_gone for each in earlier):
            yield
        self.restarting = False
        for rank in self.ranks:
            rank.launch()
