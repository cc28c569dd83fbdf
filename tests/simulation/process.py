"""A process that runs the real client, on simulated threads, time, chance and streams."""

import contextlib
import errno
import random
import sys
from types import SimpleNamespace

import greenlet

import stepwire as sw
from stepwire.client.rpc import _driver
from stepwire.client.rpc._cluster import Cluster
from stepwire.wire._messages import Welcome
from tests.simulation import threads
from tests.simulation.wire import Wire

TIMEOUT_TICKS = 50_000  # No delay comes near it, so a timeout is a hang.
# A client starts no thread of its own until it is collected, which is no part of a run.
_MODULES = [
    module
    for name, module in sys.modules.items()
    if name.startswith(("stepwire.client.", "stepwire._waits"))
    and name not in ("stepwire.client._client", _driver.__name__)
]


class Process:
    def __init__(self, job, name, program):
        self.job, self.world, self.name = job, job.world, name
        self.alive = True
        self.scheduler = greenlet.getcurrent()
        while self.scheduler.parent:
            self.scheduler = self.scheduler.parent
        self.threads, self.wires, self.clusters, self._clients = [], [], [], []
        self.news = threads.Waiters()  # For whatever a thread that waits for replies could want.
        job.processes.append(self)
        threads.Thread(lambda: program(self), process=self).start()

    @property
    def is_gone(self):
        """Whether nothing that it sent can still arrive."""
        return not self.alive and all(wire.ended for wire in self.wires)

    def connect(self):
        urls = [str(shard.number) for shard in self.job.shards]
        cluster = Cluster(urls, None, TIMEOUT_TICKS * self.world.seconds_per_tick)
        self._clients.append(client := sw.Client(cluster, contextlib.ExitStack()))
        return client

    def idle(self, slowness=3):
        self.world.soon((awake := threads.Event()).set, slowness)
        awake.wait()

    def die(self):
        self.world.note(self.name, "ends")
        self.alive = False
        for wire in self.wires:
            wire.cut()

    def free(self):
        self.alive = False
        for thread in self.threads:
            thread.unwind()
        for client in self._clients:
            client.close()
        for cluster in self.clusters:
            cluster.dialler.close(0)
        for wire in self.wires:
            wire.free()

    def dial(self, number):
        self.idle(1)
        if not (shard := self.job.shards[number]).running:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "the shard is down")
        self.wires.append(wire := Wire(self, shard))
        return wire.link


class Driver(_driver.Driver):
    """The real one, which is never let sleep: its threads wait in simulated time."""

    def __init__(self, shards):
        self._process = threads.current_thread().process

    def wait(self, call, deadline, until_sent=False, briefly=False):
        process, seconds = self._process, self._process.world.seconds
        if briefly:
            deadline = min(deadline, seconds() + 0.1)
        while True:
            outcome = super().wait(call, 0, until_sent)
            taken = sum(wire.take_requests() for wire in process.wires)
            if outcome != _driver.Outcome.WAITING or seconds() >= deadline:
                return outcome
            if not taken:  # Otherwise a full socket may have held more back.
                process.news.wait(deadline - seconds())

    def cancel(self, call):
        if not call.done:
            self._process.news.wake_all()
        super().cancel(call)

    def attach(self, shard, link):
        self._process.news.wake_all()
        super().attach(shard, link)


@contextlib.contextmanager
def simulated(world, chunk_bytes):
    """Swaps what the client's modules have imported of the outside world."""
    rng = random.Random(world.rng.random())

    def find_endpoint(url):
        return SimpleNamespace(dial=lambda _: threads.current_thread().process.dial(int(url)))

    def say_hello(link, *_):
        wire = next(each for each in threads.current_thread().process.wires if each.link is link)
        return Welcome(wire.shard.identity, chunk_bytes, 1 << 20)

    def sleep(seconds):
        threads.current_thread().block(seconds)

    def ignore(*_):
        pass

    swaps = {
        "time": SimpleNamespace(monotonic=world.seconds, sleep=sleep),
        "monotonic": world.seconds,
        "threading": threads,
        "secrets": SimpleNamespace(randbits=rng.getrandbits),
        "_random": rng,
        "Driver": Driver,
        "find_endpoint": find_endpoint,
        "say_hello": say_hello,
        # A process that has died sends nothing as it is freed.
        "_unfinished": SimpleNamespace(
            add=ignore, add_closer=ignore, discard=ignore, finish_client=ignore
        ),
    }
    real = [(m, name, vars(m)[name]) for m in _MODULES for name in swaps if name in vars(m)]
    for module, name, _ in real:
        setattr(module, name, swaps[name])
    try:
        yield
    finally:
        for each in real:
            setattr(*each)
