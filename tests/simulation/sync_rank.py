"""A rank in Sync, which pulls and submits in every order that the manual allows."""

import numpy as np

import stepwire as sw
from stepwire.checkpoint._columns import by_shard
from tests.simulation.history import KEY_COUNT, WrongRows
from tests.simulation.rank import Rank, make_tables

GREEDY_KEYS = 120_000  # One shard has no room for half of them, even with one float each.


class SyncRank(Rank):
    leaves = False  # It will close before its next step, and come back.
    spoils = None  # Its next batch will be refused, for "overflow" or "greed".

    def train(self, process):
        history, world, names = self.job.history, self.job.size, self.job.session_tables
        client = None
        for epoch in range(self.plan.epochs):
            end, has_left = self.plan.batches(self.number, epoch).stop, True
            while has_left:
                if client is None:
                    tables = make_tables(client := process.connect(), history.settings)
                own = [table for table in tables if table.name in names]
                with client.session(
                    own, self.number, world, history.reduce, wire=self.plan.wire
                ) as session:
                    has_left = self._take_steps(process, client, session, own, world, end)
                # The same client would wait for the session to end, and a new one joins it.
                if has_left and self.world.chance(0.8):
                    client = client.close()

    def _take_steps(self, process, client, session, tables, world, end):
        """True if it leaves before the end."""
        history, chance = self.job.history, self.world.chance
        names = [table.name for table in tables if table.name != history.ledger]
        last = coming = None
        while (step := session.step) < end and not self.leaves:
            if coming:
                keys, rows = coming[0], coming[1].wait()
                self.world.seen["pulled ahead"] += 1
            else:
                keys = self._draw_keys(names)
                rows = session.pull(keys) if chance(0.5) else session.prefetch(keys).wait()
            history.add_pull(process.name, step, keys, rows)
            if last:
                last.is_acknowledged = True
            arrays = {name: (keys[name], rows[name] + np.float32(self.world.now)) for name in keys}
            refusal = self._spoil(arrays, tables)
            rates = {table.name: 0.3 / (step + table.dim) for table in tables}
            last = history.add_batch(step, self.number, world, arrays, rates)
            early = session.prefetch(keys) if chance(0.2) else None
            coming = chance(0.4) and (
                later := self._draw_keys(names),
                session.prefetch(later, ahead=1),
            )
            if refusal:
                self._be_refused(client, session, last, refusal)
            elif chance(0.5):
                last.is_acknowledged = session.commit(arrays, rates) == step
            else:
                session.submit(arrays, rates)
            if early:
                history.add_pull(process.name, step, keys, early.wait())
            if chance(0.3):
                process.idle()
        if last and chance(0.5):
            session.flush()
            last.is_acknowledged = True
        self.leaves = False
        return session.step < end

    def _draw_keys(self, names):
        rng = self.world.rng
        return {
            name: np.array(rng.choices(range(KEY_COUNT), k=rng.randint(0, 6)), np.uint64)
            for name in names
            if self.world.chance(0.8)
        }

    def _spoil(self, arrays, tables):
        """Returns the code that one table, on one shard, will refuse the batch with."""
        fit = [table for table in tables if table.name != self.job.history.ledger]
        how, self.spoils = self.spoils, None
        if how is None:
            return None
        table, key = self.world.rng.choice(fit), self.world.rng.randrange(KEY_COUNT)
        keys = np.array([key, key], np.uint64)
        if how == "greed":
            keys = np.arange(GREEDY_KEYS * (shards := self.plan.shards), dtype=np.uint64)
            by_hash = self.job.history.settings[table.name].partition == "hash"
            keys = keys[by_shard(keys, shards, by_hash)[key % shards]]
        amount = 3e38 if how == "overflow" else 1
        arrays[table.name] = keys, np.full((len(keys), table.dim), amount, np.float32)
        return "not_finite" if how == "overflow" else "out_of_memory"

    def _be_refused(self, client, session, batch, code):
        ledger, opens = self.job.history.ledger, self.world.seen["open"]
        is_calm = self.job.is_calm()
        try:
            session.commit(batch.arrays, batch.rates)
        except sw.StepwireError as refusal:
            if refusal.code == code and is_calm:
                marks = client.pull({ledger: batch.arrays[ledger][0]})[ledger]
                # Once another process has opened, the undo is left to it.
                is_live = any(shard.unclosed_ranks() for shard in self.job.shards)
                if marks.any() and opens == self.world.seen["open"] and not is_live:
                    raise WrongRows(f"a refused step shows on some shards: {marks}") from None
            raise
        batch.is_acknowledged = True
