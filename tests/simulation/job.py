"""One run: the shards, the ranks, and a supervisor that starts again whatever has failed."""

import random
import tempfile
from pathlib import Path

from tests.simulation.async_rank import AsyncRank, Tally
from tests.simulation.faults import Faults
from tests.simulation.follower import Follower, watching_feeds
from tests.simulation.history import History, WrongRows
from tests.simulation.plan import WORLD_MAX, draw
from tests.simulation.process import simulated
from tests.simulation.raw_rank import RawRank
from tests.simulation.shard import Shard
from tests.simulation.sync_rank import SyncRank
from tests.simulation.world import World

EVENTS_MAX = 200_000  # Runs take a few thousand at most.
WATCH_TICKS = 100
APART_FAULT_CHANCE = 0.3  # At each event while a step is on only some shards, if the plan aims.
AUDIT_CHANCE = 0.01  # At each event. Every crash and the end of the run have an audit too.
MAX_MEMORY = 1 << 20  # It has room for any batch but a greedy one.


class Job:
    REPLAY = ""  # The options that replay this kind of run.

    def __init__(self, seed):
        self.plan, self.world = draw(seed), World(seed)
        kind = {"sync": SyncRank, "raw": RawRank}.get(self.plan.mode, AsyncRank)
        self.history = (Tally if kind is AsyncRank else History)(self.plan)
        self.size, self.session_tables = self.plan.world, list(self.history.settings)
        self._all_ranks = [kind(self, number) for number in range(WORLD_MAX)]
        self.shards, self.processes = [], []
        self._auditor = random.Random(f"audits {seed}")
        self.excused = set()  # The errors that the faults so far can explain.

    @property
    def ranks(self):
        return self._all_ranks[: self.size]

    def tamper(self, shard, frame):
        """Lets a test break the protocol, to see that the run notices."""
        return frame

    def run(self):
        # In memory, because a compaction syncs its files.
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
            simulated(self.world, self.plan.chunk_bytes),
            watching_feeds(self.shards),
        ):
            self.folder = Path(folder)
            try:
                for number in range(self.plan.shards):
                    path = self.folder / str(number)
                    self.shards.append(Shard(self.world, number, path, MAX_MEMORY))
                self._play()
                self._check()
            except Exception as failure:
                failure.add_note(
                    f"{self.plan}\nReplay: python -m tests.simulation {self.REPLAY}{self.plan.seed}"
                )
                raise
            finally:
                for process in self.processes:
                    process.free()
                for shard in self.shards:
                    shard.stop()
        return self.world

    def restart(self):
        for rank in self._all_ranks:
            for process in rank.processes:
                if process.alive:
                    process.die()
        for rank in self.ranks:
            rank.launch()

    def replace(self, rank, code):
        if code not in ("fenced", "config_mismatch") and self.world.chance(0.5):
            self.restart()
        else:
            rank.launch()

    def is_calm(self):
        """Whether each rank has one process, and nothing of an earlier one is left."""
        newest = [rank.processes[-1] for rank in self.ranks]
        return all(
            process.is_gone
            for process in self.processes
            if process not in newest and process.name != "follower"
        )

    def _play(self):
        faults, planned = Faults(self), list(self.plan.faults)
        self.restart()
        if self.plan.seed % 4 == 1:
            Follower(self, self.shards[-1])
        self.world.after(WATCH_TICKS, self._watch)
        for _ in range(EVENTS_MAX):
            if not self.world.advance():
                break
            if planned and self.world.chance(self._fault_chance()) and not self._is_over():
                getattr(faults, planned.pop())()
            faults.spring_ambush()
            self._audit()
        hanging = [rank.number for rank in self.ranks if not rank.finished]
        assert not hanging, f"ranks {hanging} never finish"

    def _audit(self):
        """Rebuilds a shard now and then. Its chance is its own, so that the run stays the same."""
        shard = self._auditor.choice(self.shards)
        if shard.running and self._auditor.random() < AUDIT_CHANCE:
            shard.check_journal()

    def _fault_chance(self):
        running = (shard.steps_taken for shard in self.shards if shard.running)
        is_due = self.plan.aims_faults and len(set(running)) > 1
        return APART_FAULT_CHANCE if is_due else self.plan.fault_chance

    def _is_over(self):
        return all(rank.finished for rank in self.ranks)

    def _watch(self):
        """A late open starts a session after the last has ended, and that needs every rank."""
        is_explained = self.plan.mode == "sync" and (self.excused or self.world.seen["leave"])
        unclosed = {rank for shard in self.shards for rank in shard.unclosed_ranks()}
        for rank in self.ranks:
            if is_explained and rank.finished and rank.number in unclosed:
                self.world.seen["finished rank started again"] += 1
                rank.launch()
        is_quiet = all(p.is_gone for p in self.processes) and all(s.running for s in self.shards)
        if not is_quiet:
            self.world.after(WATCH_TICKS, self._watch)

    def _check(self):
        plan, seen = self.plan, self.world.seen
        # Otherwise a quick rank can spend both epochs in one session, and never join the next.
        if (plan.mode == "sync" or plan.epochs == 1) and not seen["resize"]:
            unclosed = [shard.unclosed_ranks() for shard in self.shards]
            assert not any(unclosed), "every rank has closed, and a session is still live"
        for shard in self.shards:
            shard.check_journal()
        committed = self.history.check(self.shards)
        planned = {
            (step, rank)
            for rank in range(plan.world)
            for epoch in range(plan.epochs)
            for step in plan.batches(rank, epoch)
        }
        if committed not in (None, planned) and not seen["leave"] + seen["resize"]:
            raise WrongRows(f"these steps and ranks differ from the plan: {committed ^ planned}")
        seen.update([plan.mode, plan.wire])
