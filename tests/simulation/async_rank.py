"""A rank in Async, HalfAsync or Geo, and the judge of its rows.

A rank's batch n adds 2 to the n to the rank's own column, so each bit stands for one batch.
"""

import random

import numpy as np

import stepwire as sw
from stepwire.client.sessions._local import LocalRows
from stepwire.store._settings import TableSettings
from tests.simulation.history import KEY_COUNT, WrongRows
from tests.simulation.rank import Rank, make_tables


class Tally:
    def __init__(self, plan):
        rng, names = random.Random(f"tables {plan.seed}"), [f"t{n}" for n in range(plan.tables)]
        self.settings = dict.fromkeys(names, TableSettings(plan.world, sw.SGD(1), sw.Zeros()))
        self.keys = {
            (rank, batch): {
                name: np.array(rng.sample(range(KEY_COUNT), rng.randint(0, 6)), np.uint64)
                for name in names
                if rng.random() < 0.8
            }
            for rank in range(plan.world)
            for epoch in range(plan.epochs)
            for batch in plan.batches(rank, epoch)
        }
        self._totals = {name: np.zeros((KEY_COUNT, plan.world), np.int64) for name in names}
        for (rank, batch), tables in self.keys.items():
            for name, keys in tables.items():
                self._totals[name][keys, rank] += 1 << batch

    def check_pull(self, rank, batch, pulled, applied):
        """For each rank, the batches before `applied[rank]` must be there."""
        for name, rows in pulled.items():
            seen, totals = rows.astype(np.int64), self._totals[name][self.keys[rank, batch][name]]
            due = totals & ((1 << np.array(applied)) - 1)
            if (seen & ~totals).any() or (due & ~seen).any():
                raise WrongRows(
                    f"{name}: rank {rank}'s pull for batch {batch} gave {seen.tolist()}, where "
                    f"{due.tolist()} are due and {totals.tolist()} is all"
                )

    def check(self, shards):
        keys = np.arange(KEY_COUNT, dtype=np.uint64)
        for name, totals in self._totals.items():
            stores = [LocalRows(shard.table(name).store, totals.shape[1]) for shard in shards]
            if ((seen := sum(store.read(keys) for store in stores)) != totals).any():
                raise WrongRows(f"{name} ends with {seen.tolist()}, not {totals.tolist()}")


class AsyncRank(Rank):
    def train(self, process):
        plan, client = self.plan, process.connect()
        tables = make_tables(client, self.job.history.settings)
        mode = {
            "async": sw.Async(staleness=plan.staleness, merge=plan.span),
            "half_async": sw.HalfAsync(1),
            "geo": sw.Geo(every=plan.span),
        }[plan.mode]
        for epoch in range(plan.epochs):
            session = client.session(
                tables, self.number, plan.world, "sum", mode=mode, wire=plan.wire
            )
            self.world.seen["partial steps"] += bool(session.partial_steps)
            self._take_steps(process, session, plan.batches(self.number, epoch))
            if not self._may_close(process, session):
                return
            session.close()

    def _take_steps(self, process, session, batches):
        plan, tally = self.plan, self.job.history
        # A successor goes on at its seat's step. A later epoch starts at any step.
        offset = batches.start - session.step if plan.epochs > 1 else 0
        applied, is_flushed = [0] * plan.world, True
        applied[self.number] = session.step + offset
        while (batch := session.step + offset) < batches.stop:
            keys = tally.keys[self.number, batch]
            rows = session.pull(keys)
            # Geo's copies have its own changes undivided, until it has sent them.
            if plan.mode != "geo" or is_flushed:
                tally.check_pull(self.number, batch, rows, applied)
            grad = np.zeros(plan.world, np.float32)
            grad[self.number] = -(1 << batch) * (plan.world if plan.mode == "geo" else 1)
            session.commit({name: (k, np.tile(grad, (len(k), 1))) for name, k in keys.items()})
            if is_flushed := self.world.chance(0.2):
                session.flush()
            if is_flushed or plan.mode != "async":
                applied[self.number] = batch + 1
            if self.world.chance(0.3):
                process.idle()

    def _may_close(self, process, session):
        """An open that came after the session had ended would start another, and count anew."""
        session.flush()
        while process is self.processes[-1]:
            if all(other.is_gone for other in self.processes[:-1]):
                if self.processes[1:]:
                    seated = session._session
                    seated._received(seated._membership.query(0), float("inf"))
                if process is self.processes[-1]:
                    self.may_be_replaced = False
                    return True
            process.idle()
        return False
