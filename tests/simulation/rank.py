"""One rank of the job, and the processes that hold its seat in turn."""

import numpy as np

from stepwire.wire import Kind
from stepwire.wire._codes import Code
from stepwire.wire._messages import Terms
from tests.simulation.process import Process
from tests.simulation.seat import Seat, find_table


class Rank:
    def __init__(self, job, number):
        self.job, self.plan, self.world, self.number = job, job.plan, job.world, number
        self.processes = []
        self.opened = self.closing = self.finished = False

    def launch(self):
        assert len(self.processes) < 50, f"rank {self.number} is replaced for ever"
        process = Process(self.job, f"rank {self.number}.{len(self.processes)}", self._refused)
        self.processes.append(process)
        process.run(self._program(process))

    def _refused(self, process, code):
        """False if nothing that has happened explains the refusal."""
        replaced = len(self.processes) > 1 and not self.closing
        # A holder that has been overtaken can ask for a step that its successor has left behind.
        overtaken = replaced and code in (Code.FENCED, Code.STEP_MISMATCH)
        if not overtaken and not (code == Code.SESSION_FAILED and self.job.restarting):
            return False
        self.world.seen["fenced" if overtaken else "session_failed"] += 1
        process.die()
        # The open of a process that was replaced can arrive last.
        if process is self.processes[-1] and not self.job.restarting:
            self.launch()
        return True

    def _program(self, process):
        plan, seats = self.plan, []
        for workload in self.job.workloads:
            ids = yield from find_table(process, workload)
            terms = Terms(plan.world, workload.reduce, plan.mode, None, plan.staleness)
            seats.append(Seat(process, workload, ids, terms, self.number))
        for epoch in range(plan.epochs):
            for seat in seats:
                yield from seat.open()
            self.opened = True
            if plan.mode == "sync":
                yield from self._train_in_step(seats, plan.batches(self.number, epoch))
            else:
                yield [self._train_alone(seat, plan.batches(self.number, epoch)) for seat in seats]
            if not (yield from self._may_close(process, seats)):
                return
            for seat in seats:
                yield from seat.close(seat.step)
        self.finished = True

    def _may_close(self, process, seats):
        """An open that comes after the session has ended starts another, which is no fault."""
        while process is self.processes[-1]:
            if not self.job.restarting and all(other.is_gone for other in self.processes[:-1]):
                for seat in seats if len(self.processes) > 1 else ():
                    yield seat.bare(Kind.QUERY, 0)
                if process is self.processes[-1] and not self.job.restarting:
                    self.closing = True
                    return True
            yield
        return False

    def _train_in_step(self, seats, batches):
        first = min(min(seat.counts) for seat in seats)
        for seat in seats:
            if min(seat.counts) > first:
                self.world.seen["tables apart"] += 1
                yield from seat.open(first)
            seat.step = max(first, batches.stop)
        assert self.processes[1:] or first == batches.start
        pending = []
        for step in range(first, batches.stop):
            if self.world.chance(0.5):  # A commit, where the others are submits.
                yield from self._wait_for(pending)
            keys = [seat.workload.keys[self.number, step] for seat in seats]
            pulls = [seat.start_pull(each, step) for seat, each in zip(seats, keys, strict=True)]
            yield from self._wait_for(pending)
            replies = yield from self._wait_for(pulls)
            for seat, each, reply in zip(seats, keys, replies, strict=True):
                rows, workload = seat.rows(each, reply), seat.workload
                workload.check_pull(self.number, step, rows, [step] * self.plan.world)
                grads = workload.grads(self.number, step, rows)
                pending.append(seat.submit(each, grads, step, workload.rate(step)))
                if self.world.chance(0.3):
                    yield
        yield from self._wait_for(pending)

    def _wait_for(self, calls):
        replies = []
        while calls:
            replies.append((yield calls.pop(0)))
        return replies

    def _train_alone(self, seat, batches):
        plan, workload, rng = self.plan, seat.workload, self.world.rng
        seat.step = min(seat.counts)
        # A successor goes on at its seat's step. A later epoch starts at any step.
        offset = batches.start - seat.step if plan.epochs > 1 else 0
        while (batch := seat.step + offset) < batches.stop:
            cuts = [count - seat.step for count in seat.counts if count > seat.step]
            limit = plan.span if plan.staleness is None else min(plan.span, plan.staleness + 1)
            span = min(rng.randint(1, limit), batches.stop - batch, *cuts)
            keys, applied = workload.keys[self.number, batch], self._surely_applied(batch)
            replies = yield seat.start_pull(keys, seat.step)
            workload.check_pull(self.number, batch, seat.rows(keys, replies), applied)
            last = seat.step + span - 1
            if plan.staleness is not None:
                yield seat.bare(Kind.QUERY, last)
            merged = range(batch, batch + span)
            keys = np.concatenate([workload.keys[self.number, each] for each in merged])
            grads = np.concatenate([workload.grads(self.number, each, None) for each in merged])
            self.world.seen["merged steps"] += span > 1
            yield seat.submit(keys, grads, last, workload.rate(batch), span - 1)
            seat.step = last + 1

    def _surely_applied(self, batch):
        """How many of each rank's batches a pull that is sent now must see."""
        bounded = self.plan.staleness is not None and self.plan.epochs == 1
        others = max(batch - self.plan.staleness, 0) if bounded else 0
        return [batch if rank is self else others * rank.opened for rank in self.job.ranks]
