"""A rank of a raw session, whose chunks may come in any order and any number of times."""

import itertools

import numpy as np

from stepwire.wire import Header, Kind, pack
from stepwire.wire._codec import read_answer
from stepwire.wire._codes import Code, Op
from stepwire.wire._messages import Status, StatusRequest, decode, encode
from tests.simulation.process import Process
from tests.simulation.seat import find_table


class SessionLost(Exception):
    """A crash fails a raw session. The job goes on in the next, where the table is."""


class RawRank:
    def __init__(self, job, number):
        self.job, self.plan, self.world, self.number = job, job.plan, job.world, number
        self.workload, self.finished = job.workloads[0], False

    def launch(self):
        self.process = Process(self.job, f"rank {self.number}", None)
        self.process.run(self._program())

    def _program(self):
        self.ids = yield from find_table(self.process, self.workload)
        for session in itertools.count(1):
            (reply,) = yield self.process.call(Op.STATUS, [[encode(StatusRequest())]], self.ids)
            try:
                yield from self._train(session, decode(reply, Status).clock)
            except SessionLost:
                self.world.seen["raw session failed"] += 1
            else:
                self.finished = True
                return

    def _train(self, session, first):
        workload, size, sent = self.workload, self.plan.chunk_rows, []
        dim, steps = workload.settings.dim, self.plan.steps[self.number] - first
        terms = {
            "session": session,
            "rank": self.number,
            "world": self.plan.world,
            "dim": dim,
            "learning_rate": workload.rate(0),
            "divisor": self.plan.world if workload.reduce == "mean" else 1,
        }
        for step in range(steps):
            keys = workload.keys[self.number, first + step]
            (reply,) = yield self.process.call(Op.PULL_INITIAL, [[keys.tobytes()]], self.ids)
            rows = np.frombuffer(reply, np.float32).reshape(-1, dim)
            workload.check_pull(self.number, first + step, rows, None)
            grads = workload.grads(self.number, first + step, rows)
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
            chunks += self.world.rng.choices(sent, k=self.world.rng.randint(0, 2))
            self.world.rng.shuffle(chunks)
            self.world.seen["reordered chunks"] += len(chunks) > 1
            yield from self._exchange(chunks)
            while (yield from self._exchange([pack(Header(kind=Kind.QUERY, **terms))])) < step:
                yield
        if steps:
            yield from self._exchange([pack(Header(step=steps - 1, kind=Kind.CLOSE, **terms))])

    def _exchange(self, payloads):
        calls = [self.process.call(Op.EXCHANGE, [[each]], self.ids) for each in payloads]
        for call in calls:
            call.tolerated = [Code.SESSION_FAILED]
        for call in calls:
            (reply,) = yield call
            if reply is Code.SESSION_FAILED:
                raise SessionLost
        return read_answer(reply)
