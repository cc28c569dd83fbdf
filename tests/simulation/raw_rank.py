"""A rank of a raw session, whose chunks may come in any order and any number of times."""

import itertools

import numpy as np

import stepwire as sw
from stepwire.wire import Header, Kind, pack
from tests.simulation.history import KEY_COUNT
from tests.simulation.rank import Rank, make_tables

RATE = 0.3


class RawRank(Rank):
    def train(self, process):
        [table] = make_tables(client := process.connect(), self.job.history.settings)
        for session in itertools.count(1):
            try:
                self._take_steps(process, client, table, session)
                return
            except sw.SessionFailed:  # A crash fails a raw session, and the next goes on.
                self.world.seen["raw session failed"] += 1

    def _take_steps(self, process, client, table, session):
        history, rng, name = self.job.history, self.world.rng, table.name
        first, size, sent = table.step, rng.choice([1, 3, 100]), []
        terms = {
            "session": session,
            "rank": self.number,
            "world": self.plan.world,
            "dim": table.dim,
            "learning_rate": RATE,
            "divisor": self.plan.world if history.reduce == "mean" else 1,
        }
        for step in range(steps := self.plan.steps[self.number] - first):
            # With no ledger to tell them apart, a batch that is sent again has to be the same.
            draws = np.random.default_rng([self.number, first + step])
            keys = draws.integers(0, KEY_COUNT, draws.integers(7), np.uint64)
            rows = table.pull(keys, missing="initial")
            history.add_pull(process.name, first + step, {name: keys}, {name: rows})
            grads = rows + draws.standard_normal(rows.shape, np.float32)
            arrays = {name: (keys, grads)}
            history.add_batch(first + step, self.number, self.plan.world, arrays, {name: RATE})
            parts = [slice(at, at + size) for at in range(0, max(len(keys), 1), size)]
            chunks = [
                pack(
                    Header(step=step, rows=len(keys[part]), chunk=n, chunks=len(parts), **terms),
                    keys[part],
                    grads[part],
                )
                for n, part in enumerate(parts)
            ]
            sent += chunks
            chunks += rng.choices(sent, k=rng.randint(0, 2))
            rng.shuffle(chunks)
            self.world.seen["reordered chunks"] += len(chunks) > 1
            for chunk in chunks:
                client.exchange(name, chunk)
            while client.exchange(name, pack(Header(kind=Kind.QUERY, **terms))) < step:
                process.idle()
        if steps:
            client.exchange(name, pack(Header(step=steps - 1, kind=Kind.CLOSE, **terms)))
