"""What the soak's clients do. Each has tables of its own, with a bounded set of keys."""

import contextlib
import tempfile
import time

import numpy as np

import stepwire as sw
from stepwire.testing._peers import RawPeer, pull_frame
from tests.support.sites import PATIENCE

DIM, KEYS = 8, 2000
PAUSE_SECONDS = 0.03
MODES = [sw.Sync(), sw.Async(merge=2), sw.Async(staleness=1), sw.HalfAsync(1), sw.Geo(every=2)]


class Visit:
    def __init__(self, client, url, name, folder, rng):
        self.client, self.url, self.folder, self.rng = client, url, folder, rng
        self.table = client.table(name, DIM, optimizer=sw.Adagrad(lr=0.01))
        self.job = str(rng.integers(2**62))

    def batch(self):
        rows = self.rng.integers(KEYS)
        return self.rng.integers(KEYS, size=rows), self.rng.standard_normal((rows, DIM))

    def open(self, world=1, **terms):
        self.table.abort()  # The server may have yet to notice that the last holder was killed.
        return self.table.session(0, world, job=self.job, **terms)

    def train(self):
        with self.open(mode=MODES[self.rng.integers(len(MODES))]) as session:
            for _ in range(4):
                keys, grads = self.batch()
                session.submit(keys, session.pull(keys) + grads)

    def leave_in_mid_step(self):
        session = self.open(world=2)
        pending = session.submit(*self.batch())
        session.prefetch(self.batch()[0])
        with contextlib.suppress(sw.StepTimeout):  # The client's close would wait for it otherwise.
            pending.wait(0.001)

    def abort(self):
        with contextlib.suppress(ZeroDivisionError), self.open(world=2) as session:
            session.submit(*self.batch())
            raise ZeroDivisionError

    def read_and_write(self):
        self.table.assign(*self.batch())
        self.table.delete(self.batch()[0][:50])
        self.table.pull(self.batch()[0])
        self.table.digest()
        assert sum(len(keys) for keys, _ in self.table.batches()) <= KEYS

    def save(self):
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            self.client.save(f"{folder}/saved")

    def misbehave(self):
        pull = pull_frame(self.table._remote.ids[0], bytes(8 * KEYS))
        hello, data = [
            (False, self.rng.bytes(100)),
            (True, self.rng.bytes(100)),
            (True, pull[:1000]),
            (True, pull * 4),
        ][self.rng.integers(4)]
        with contextlib.closing(RawPeer(self.url, hello)) as peer, contextlib.suppress(OSError):
            peer.write(data)


ACTS = [
    *[Visit.train] * 4,
    *[Visit.leave_in_mid_step, Visit.abort, Visit.read_and_write, Visit.misbehave] * 2,
    Visit.save,
]


def visit_for_ever(urls, slot, folder, seed, visits):
    rng = np.random.default_rng(seed)
    while True:
        url = urls[rng.integers(len(urls))]
        with sw.connect(url, PATIENCE) as client:
            ACTS[rng.integers(len(ACTS))](Visit(client, url, f"visitor {slot}", folder, rng))
        visits[slot] += 1
        time.sleep(PAUSE_SECONDS)
