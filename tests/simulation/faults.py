"""What can befall a job. A plan names the methods, and each picks its own victim."""

import numpy as np

import stepwire as sw
from stepwire._runs._claims import Claim
from tests.simulation.plan import WORLD_MAX
from tests.simulation.process import Process
from tests.support.shares import read_share


class Faults:
    SIDE = "side"  # No rank trains the table of this name.

    def __init__(self, job):
        self.job, self.world = job, job.world
        self._is_saving = self._has_chores = False
        self._ambushes = 0

    def cut(self):
        """Replies are lost, and requests may arrive after their copies on the next connection."""
        wires = [wire for shard in self.job.shards for wire in shard.wires if not wire.is_cut]
        for wire in self._choose("cut", wires):
            wire.cut()

    def crash(self):
        """The server must recover its rows and sessions as they were."""
        for shard in self._choose_shard("crash"):
            shard.crash()

    def tear(self):
        """A server crashes while it appends, and the log is cut in or between those records."""
        for shard in self._choose_shard("tear"):
            shard.tears = True

    def compact(self):
        """The server may crash in the middle of it."""
        for shard in self._choose_shard("compaction"):
            shard.compact()
            if self.world.chance(0.4):
                self.world.soon(lambda shard=shard: shard.running and shard.crash(), slowness=10)

    def pause(self):
        """Writers are held back, as for a slow reader of a snapshot."""
        for shard in self._choose_shard("pause"):
            shard.pause()

    def takeover(self):
        """The old holder lives on, until it finds that it is fenced."""
        for rank in self._choose_rank("takeover", "fenced"):
            rank.launch()

    def death(self):
        for rank in self._choose_rank("death", "fenced"):
            rank.processes[-1].die()
            rank.launch()

    def leave(self):
        """A rank closes, and another process opens its seat."""
        for rank in self._choose_rank("leave"):
            rank.leaves = True

    def overflow(self):
        """One table on one shard refuses a step as not finite."""
        for rank in self._choose_rank("overflow", "not_finite", "session_failed", "fenced"):
            rank.spoils = "overflow"

    def greed(self):
        """One table on one shard refuses a step for lack of memory."""
        for rank in self._choose_rank("greed", "out_of_memory", "session_failed", "fenced"):
            rank.spoils = "greed"

    def restart(self):
        self._note("restart", "fenced")
        self.job.restart()

    def resize(self):
        """The job starts again with another world, or on other tables."""
        self._note("resize", "fenced", "config_mismatch", "session_failed")
        rng, history = self.world.rng, self.job.history
        others = [name for name in history.settings if name != history.ledger]
        self.job.session_tables = [history.ledger, *rng.sample(others, rng.randint(1, len(others)))]
        self.job.size = rng.randint(1, WORLD_MAX)
        self.job.restart()

    def abort(self):
        self._note("abort", "fenced", "session_failed")
        name = self.world.rng.choice(self.job.session_tables)
        self._operate(lambda client: client.table(name).abort(), "unknown_table")

    def save(self):
        def save_and_read(client):
            try:
                client.save(path := self.job.folder / "saved")
            finally:
                self._is_saving = False
            self.world.seen["save"] += 1
            self.job.history.add_save([t for t in read_share(path)[1] if t.name != self.SIDE])

        if not self._is_saving:
            self._is_saving = True
            self.world.note("fault: save")
            self._operate(save_and_read, "unknown_table", "interrupted", "half_loaded")

    def chores(self):
        """An operator makes every other kind of change, on a table beside the job's."""

        def work(client):
            table = client.table(self.SIDE, 2, optimizer=sw.Adagrad(1), evict_after=3)
            table.assign(range(6), np.ones((6, 2)), slots=np.full((6, 2), 2.0))
            table.assign(range(4, 8), np.zeros((4, 2)), slots="keep")
            Claim("chores").write(table._remote)
            client.save(path := self.job.folder / "side", tables=[self.SIDE])
            table.delete([1, 2])
            client.load(path, discard_old=self.world.chance(0.5))
            if self.world.chance(0.5):
                client.drop(self.SIDE)
            self.world.seen["chores"] += 1

        if not self._has_chores:
            self._has_chores = True
            self.world.note("fault: chores")
            self._operate(work, "interrupted")

    def ambush(self):
        """Keeps a death and another fault for the middle of a repair."""
        self._ambushes += 1
        self.death()

    def spring_ambush(self):
        is_due = self._ambushes and any(shard.is_frozen() for shard in self.job.shards)
        if is_due and self.world.chance(0.3):
            self._ambushes -= 1
            self._note("fault in a repair")
            self.world.rng.choice([self.death, self.takeover, self.crash, self.compact])()

    def _operate(self, use, *excused):
        def program(process):
            try:
                use(process.connect())
            except sw.StepwireError as failure:
                if process.alive and failure.code not in excused:
                    raise
            process.die()

        Process(self.job, "operator", program)

    def _note(self, fault, *excused):
        self.world.note("fault:", fault)
        self.world.seen[fault] += 1
        self.job.excused.update(excused)

    def _choose(self, fault, among):
        """A list of one victim, or of none."""
        if not among:
            return []
        self.world.note("fault:", fault, index := self.world.rng.randrange(len(among)))
        return [among[index]]

    def _choose_shard(self, fault):
        return self._choose(fault, [shard for shard in self.job.shards if shard.running])

    def _choose_rank(self, fault, *excused):
        ranks = [rank for rank in self.job.ranks if rank.may_be_replaced and not rank.finished]
        if ranks:
            self.world.seen[fault] += 1
            self.job.excused.update(excused)
        return self._choose(fault, ranks)
