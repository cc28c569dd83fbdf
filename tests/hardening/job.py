"""A job that trains in the background for as long as a test likes, and is then checked."""

import itertools
import time

import numpy as np

import stepwire as sw
from stepwire.testing._reference import assert_rows, batch, expected_rows, make_table
from tests.support.sites import PATIENCE, processes, until

PAUSE_SECONDS = 0.02


def train_for_ever(url, rank):
    table = sw.connect(url, PATIENCE).table("items")
    with table.session(rank, 2) as session:
        for step in itertools.count(session.step):
            keys, noise = batch(rank, step, table.dim)
            assert session.commit(keys, session.pull(keys) + noise) == step
            time.sleep(PAUSE_SECONDS)


class Victim:
    """A process that runs until it is killed. To have ended before that is a failure."""

    def __init__(self, function, *arguments):
        self._process = processes.Process(target=function, args=arguments, daemon=True)
        self._process.start()

    def check(self):
        assert self._process.is_alive(), "a client has failed: see its traceback"

    def kill(self):
        try:
            self.check()
        finally:
            self._process.kill()
            self._process.join()
            self._process.close()


class Job:
    """Two ranks, whose gradients depend on the rows that they pull."""

    def __init__(self, client):
        self.table, self._ranks = make_table(client), {}

    def start(self, rank, url):
        """Kills the rank first, if it is running."""
        if rank in self._ranks:
            self._ranks.pop(rank).kill()
        self._ranks[rank] = Victim(train_for_ever, url, rank)

    def goes_on(self):
        """Returns once more steps have been applied."""
        goal = self.table.step + 3

        def is_there():
            for rank in self._ranks.values():
                rank.check()
            return self.table.step >= goal

        until(is_there)

    def stop(self):
        while self._ranks:
            self._ranks.popitem()[1].kill()

    def finish(self):
        """Stops, and compares the table with the same number of steps in numpy."""
        self.goes_on()
        self.stop()
        self.table.abort()  # A dead rank's last step may still be on its way.
        steps = self.table.step
        touched = np.unique(
            [batch(rank, step, self.table.dim)[0] for rank in range(2) for step in range(steps)]
        )
        with sw.connect("local://") as client:
            twin = make_table(client)
            want = expected_rows(twin, (steps, steps))
            twin.assign(touched, want[touched])
            assert_rows(self.table, want)
            assert self.table.digest() == twin.digest()
