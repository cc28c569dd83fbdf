"""A model's whole life: it is trained, saved, rolled back and altered, on servers that lose it.

One trainer adds a fresh amount to every key of two tables in each step, so the rows of a whole
state are all equal, and say which state it is. Savers, listers and followers read beside it.
"""

import contextlib
import random
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import numpy as np

import stepwire as sw
from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.server.requests import _save_transfer
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from tests.simulation.follower import Follower, weights_of
from tests.simulation.history import WrongRows
from tests.simulation.job import EVENTS_MAX, Job
from tests.simulation.process import Process
from tests.simulation.world import World

KEYS = np.arange(6, dtype=np.uint64)
NAMES = ("a", "b")
SETTINGS = {"dim": 1, "optimizer": sw.SGD(1), "initializer": sw.Zeros(), "partition": "mod"}
FAULTS = ["cut", "crash", "compact", "kill", "kill", "late", "late", "wipe", "lose_tail"]
ROUNDS = 5
# Only a server that has lost its state, or a client that died in a load or a drop, explains these.
BROKEN = ("state_lost", "half_loaded", "half_dropped", "unknown_table", "step_mismatch")
PASSING = ("table_in_use", "interrupted", "session_failed", "fenced", "half_altered")


@dataclass(frozen=True)
class LifePlan:
    seed: int
    shards: int
    faults: tuple[str, ...]
    hold_seconds: float  # With 0, every hold of a save has run out before its client is heard from.
    chunk_bytes = 1 << 16


class State(NamedTuple):
    clock: int
    a: float
    b: float


def value_of(rows, who):
    if len(values := np.unique(rows)) != 1 or np.size(rows) != len(KEYS):
        raise WrongRows(f"{who} has read the rows {np.ravel(rows).tolist()}")
    return float(values[0])


def digest_of(value):
    store = NativeStorage(None).open("any", TableSettings(1))
    store.assign(KEYS, np.full((len(KEYS), 1), value, np.float32), True)
    return "{:016x}{:016x}".format(*store.digest())


class Life(Job):
    REPLAY = "--life "

    def __init__(self, seed):
        rng = random.Random(f"life {seed}")
        faults = rng.choices(rng.sample(FAULTS, rng.randint(2, len(FAULTS))), k=rng.randint(1, 10))
        self.plan = LifePlan(seed, rng.choice([1, 2, 2, 3]), tuple(faults), rng.choice([0, 0, 1e6]))
        self.world, self.shards, self.processes = World(seed), [], []
        self.states = {first := State(0, 1, 1)}  # Each is the serial run of some batches.
        self.possible = {first}  # The tables are in one of these, or refuse to be trained.
        self.undone, self.read, self.versions, self.saves = set(), set(), {}, []
        self.losses, self.judged_losses, self.is_harmed = 0, 0, False
        self.may_go_back = self.has_dropped = False
        self.rounds, self.loading, self.trainer = 0, None, None

    @property
    def is_over(self):
        return self.rounds > ROUNDS

    def _play(self):
        with mock.patch.object(_save_transfer, "_HOLD_SECONDS", self.plan.hold_seconds):
            Process(self, "founder", self._found)
            while self.world.advance():
                pass
            for shard in self.shards:
                shard.note_synced()
            self.followers = [LifeFollower(self, shard) for shard in self.shards]
            self._launch()
            for number in range(2):
                Process(self, f"reader {number}", self._read)
            planned = list(self.plan.faults)
            for _ in range(EVENTS_MAX):
                if not self.world.advance():
                    return
                chance = len(self.plan.faults) / (300 * self.plan.shards)
                if planned and not self.is_over and self.world.chance(self._aimed(chance)):
                    self._befall(planned.pop())
        raise AssertionError("the run never ends")

    def _aimed(self, chance):
        """Many faults are kept for moments when the shards differ."""
        running = (each.catalog.tables for each in self.shards if each.running)
        kinds = {tuple((table.steps.clock, table.lineage) for table in each) for each in running}
        return 0.15 if len(kinds) > 1 and self.plan.seed % 2 else chance

    def _befall(self, fault):
        rng, shard = self.world.rng, self.world.rng.choice(self.shards)
        if not shard.running:
            return
        self.world.note("fault:", fault, shard.number)
        self.world.seen[fault] += 1
        if fault == "kill":
            self.trainer.die()
            self._launch()
        elif fault == "cut" and shard.wires:
            rng.choice(shard.wires).cut()
        elif fault == "late":
            for wire in shard.wires:
                wire.is_late |= wire.process.name.startswith("reader")
        elif fault in ("crash", "compact"):
            getattr(shard, fault)()
        elif fault in ("wipe", "lose_tail"):
            accepts = fault == "lose_tail" and self.world.chance(0.5)
            shard.wipe() if fault == "wipe" else shard.lose_tail(accepts)
            self.losses, self.is_harmed = self.losses + 1, True
            self.may_go_back |= accepts
            self.possible = {self.loading}

    def _check(self):
        if wrong := self.read & self.undone:
            raise WrongRows(f"a reader has seen {wrong}, whose last step was then undone")
        for shard, follower in zip(self.shards, self.followers, strict=True):
            shard.check_journal()
            assert weights_of(follower.catalog) == weights_of(shard.catalog)

    def _found(self, process):
        client = process.connect()
        for name in NAMES:
            client.table(name, **SETTINGS).assign(KEYS, np.ones((len(KEYS), 1)))
        self._save(client, process)
        process.die()

    def _launch(self):
        assert len(self.processes) < 300, "the trainer is replaced for ever"
        self.trainer = Process(self, f"trainer {len(self.processes)}", self._work)

    def _work(self, process):
        process.idle(len(self.processes))
        try:
            client, must_load = process.connect(), False
            while not self.is_over:
                try:
                    if must_load or self.world.chance(0.1):
                        self._load(client)
                    must_load = not self._train(client)
                except sw.StepwireError as failure:
                    self.world.note(process.name, "fails with", failure.code)
                    self.world.seen[failure.code] += process.alive
                    must_load |= failure.code in BROKEN
                    is_explained = failure.code in (PASSING + BROKEN * self.is_harmed)
                    if not (process.alive and is_explained):
                        raise
                    process.idle(10)
        except sw.StepwireError:
            if process.alive:
                raise
        process.die()

    def _load(self, client):
        path, self.loading, version = self.world.rng.choice(self.saves)
        self.possible.add(self.loading)
        self.is_harmed, self.judged_losses, losses = True, -1, self.losses
        try:
            client.load(path, discard_old=self.world.chance(0.3))
        except sw.StepwireError as failure:
            if failure.code != "config_mismatch":
                raise
            self.has_dropped = True
            self.world.seen["dropped for a load"] += client.drop("a")
            client.load(path)
        found = client.table("a").version
        if losses == self.losses:
            assert found == version
            self.world.seen["load"] += 1
            self.possible, self.is_harmed, self.may_go_back = {self.loading}, False, False

    def _train(self, client):
        """Returns False if the servers have another model than ours."""
        losses, rng = self.losses, self.world.rng
        if self.is_harmed and self.world.chance(0.5):
            with contextlib.suppress(sw.StepwireError):  # A job that restarts creates its tables.
                client.table("a", **SETTINGS), client.table("b", **SETTINGS)
        tables = [client.table(name) for name in NAMES]
        if any(len(table) == 0 for table in tables):
            assert self.is_harmed
            return False
        with client.session(tables) as session:
            rows = session.pull(dict.fromkeys(NAMES, KEYS))
            state = State(session.step, *(value_of(rows[name], "the trainer") for name in NAMES))
            self._judge(state, losses)
            for _ in range(rng.randint(1, 3)):
                amount = rng.randint(1, 5000)
                added = amount * tables[0].optimizer.lr
                state = State(state.clock + 1, state.a + added, state.b + amount)
                self.states.add(state), self.possible.add(state)
                session.commit(
                    dict.fromkeys(NAMES, (KEYS, np.full((len(KEYS), 1), -float(amount))))
                )
                self.possible = {state} if losses == self.losses else self.possible
        version = tables[0].version
        if losses == self.losses:
            self._note_version(version, state)
            self.rounds += 1
        if not self.is_over and self.world.chance(0.3):
            optimizer, evict_after = sw.SGD(rng.choice([1, 2, 3])), rng.choice([None, None, 50])
            tables[0].alter(optimizer=optimizer, evict_after=evict_after)
            self.world.seen["alter"] += 1
        return True

    def _judge(self, state, losses):
        """The trainer has opened a session, and found this state."""
        if losses != self.losses:
            return
        if state not in (self.states if self.may_go_back else self.possible):
            raise WrongRows(f"the trainer has found {state}, and not one of {self.possible}")
        self.world.seen["went on after a loss"] += state not in self.possible
        if self.judged_losses == losses:
            self.undone |= {each for each in self.possible if each.clock > state.clock}
        self.possible, self.judged_losses = {state}, losses
        self.is_harmed = self.may_go_back = False

    def _note_version(self, version, state):
        if self.versions.setdefault(version, state) != state:
            raise WrongRows(f"{state} has the version of {self.versions[version]}")

    def _read(self, process):
        client = process.connect()
        while not self.is_over:
            process.idle(20)
            try:
                self.world.rng.choice([self._save, self._list, self._digest])(client, process)
            except sw.StepwireError as failure:
                if failure.code not in (*BROKEN, *PASSING):
                    raise
                self.world.seen[f"a reader's {failure.code}"] += 1
        process.die()

    def _save(self, client, process):
        path = self.folder / f"{process.name} at {self.world.now}"
        base = self.saves[-1][0] if self.saves and self.world.chance(0.5) else None
        client.save(path, base, tables=NAMES)
        tables = Checkpoint(path).tables
        if any(table.rows == 0 for table in tables.values()):
            assert self.losses  # A restarted job has created the table anew.
            return
        rows = [np.concatenate([part.values for part in tables[n].parts()]) for n in NAMES]
        state = State(tables["a"].clock, *(value_of(each, "a save") for each in rows))
        if state not in self.states and not self.has_dropped:
            raise WrongRows(f"a save has {state}, which no serial run has had")
        if state in self.states:
            self._note_version(tables["a"].version, state)
            self.read.add(state), self.saves.append((path, state, tables["a"].version))
            self.world.seen["delta" if base else "whole save"] += 1

    def _list(self, client, process):
        if rows := [rows for _, rows in client.table("b").batches()]:
            value = value_of(np.concatenate(rows), "a listing")
            self._note_read("listing", {each for each in self.states if each.b == value})

    def _digest(self, client, process):
        if int(digest := client.table("b").digest(), 16):
            self._note_read("digest", {each for each in self.states if digest_of(each.b) == digest})

    def _note_read(self, what, states):
        if not states:
            raise WrongRows(f"a {what} has rows that no serial run has had")
        self.read |= states if len(states) == 1 else set()
        self.world.seen[what] += 1


class LifeFollower(Follower):
    has_had_it = False

    def may_be_killed(self):
        return False

    def is_over(self):
        return all(not each.alive for each in self.job.processes if each.name != "follower")

    def check(self):
        """It shows one whole state of the model, unless a user has dropped a table."""
        shown = weights_of(self.catalog)
        self.has_had_it |= all(name in shown and shown[name][1] for name in NAMES)
        if not self.has_had_it or self.job.has_dropped:
            return
        values = [
            {np.frombuffer(row, "f")[0] for row in shown[n][1].values()} for n in sorted(shown)
        ]
        found = {State(shown["a"][0], *each) for each in zip(*values, strict=False)}
        if len(shown) != 2 or set(map(len, values)) != {1} or not found <= self.job.states:
            raise WrongRows(f"a follower shows {shown}")
