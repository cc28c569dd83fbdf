"""One rank of the job, and the processes that hold its seat in turn."""

import stepwire as sw
from tests.simulation.process import Process


def make_tables(client, settings):
    return [
        client.table(
            name,
            each.dim,
            optimizer=each.optimizer,
            initializer=each.initializer,
            admission=each.admission,
            evict_after=each.evict_after,
            partition=each.partition,
        )
        for name, each in settings.items()
    ]


class Rank:
    """Each mode gives it a train(), which is the whole program of one process."""

    may_be_replaced = True

    def __init__(self, job, number):
        self.job, self.plan, self.world, self.number = job, job.plan, job.world, number
        self.processes = []
        self.finished = False

    def launch(self):
        assert len(self.processes) < 100, f"rank {self.number} is replaced for ever"
        self.finished = False
        name = f"rank {self.number}.{len(self.processes)}"
        self.processes.append(Process(self.job, name, self._main))

    def _main(self, process):
        # A supervisor backs off, since a dead rank holds its session until its last frame is in.
        backoff = max(len(self.processes) - 50, 1)
        process.idle(self.world.rng.choice([1, 1, 10]) * backoff)
        try:
            self.train(process)
        except sw.StepwireError as failure:
            if not process.alive:
                return
            self.world.note(process.name, "fails with", failure.code)
            if failure.code not in self.job.excused:
                raise
            self.world.seen[failure.code] += 1
            process.die()
            if process is self.processes[-1]:
                self.job.replace(self, failure.code)
        else:
            self.finished |= process is self.processes[-1]
            process.die()
