"""A client's connections and retries, written from docs/protocol.md.

Its programs are generators. They yield a call to wait for its replies, a list of generators to run
them side by side, or None to let time pass.
"""

import itertools
from functools import partial

from stepwire.wire._codes import Code, Op
from tests.simulation.wire import Wire, frame


class Call:
    def __init__(self, shards):
        self.replies = [None] * shards
        self.waiting = 0
        self.then = None
        self.tolerated = []  # Refusals that are given to the program, as replies.


class Process:
    def __init__(self, job, name, on_refusal):
        self.job, self.world, self.name, self.id = job, job.world, name, job.new_id()
        self.alive = True
        self.resumes = {}  # For each seat, the frames that resume it on each shard.
        self.wires = []
        self._on_refusal = on_refusal
        self._requests = itertools.count(1)
        self._current = [None] * len(job.shards)
        self._unanswered = [{} for _ in job.shards]
        for shard in job.shards:
            self.world.soon(partial(self._dial, shard))

    @property
    def is_gone(self):
        """Whether nothing that it sent can still arrive."""
        return not self.alive and all(wire.ended for wire in self.wires)

    def call(self, op, bodies, tables=None, ticket=0, merged=0):
        """`bodies` has a list of frames' bodies for each shard."""
        call, request = Call(len(bodies)), next(self._requests)
        self.world.note(self.name, "request", request, Op(op).name, [len(each) for each in bodies])
        for shard, each in enumerate(bodies):
            table = tables[shard] if tables else 0
            if frames := [frame(op, body, request, table, ticket, merged) for body in each]:
                call.waiting += 1
                self._unanswered[shard][request] = call, frames
                for data in frames if self._current[shard] else ():
                    self._current[shard].send(data)
        return call

    def run(self, program, done=None, value=None):
        if not self.alive:
            return
        try:
            awaited = program.send(value)
        except StopIteration:
            (done or self.die)()
            return
        resume = partial(self.run, program, done)
        if awaited is None:
            self.world.soon(resume, slowness=3)
        elif isinstance(awaited, list):
            left = itertools.count(len(awaited) - 1, -1)
            for each in awaited:
                self.run(each, lambda: next(left) or resume())
        elif awaited.waiting:
            awaited.then = resume
        else:
            resume(awaited.replies)

    def die(self):
        self.world.note(self.name, "ends")
        self.alive = False
        for wire in self.wires:
            wire.cut()

    def _dial(self, shard):
        if not self.alive:
            return
        if not shard.running:
            self.world.soon(partial(self._dial, shard), slowness=3)
            return
        number = shard.number
        on_reply, on_cut = partial(self._take_reply, number), partial(self._lose, shard)
        wire = self._current[number] = Wire(self.world, shard, on_reply, on_cut, self.job.tamper)
        self.wires.append(wire)
        for frames in self.resumes.values():
            wire.send(frames[number])
        for _, frames in self._unanswered[number].values():
            for data in frames:
                wire.send(data)

    def _lose(self, shard):
        self._current[shard.number] = None
        self.world.seen["reconnect"] += self.alive
        self.world.soon(partial(self._dial, shard))

    def _take_reply(self, shard, request, status, body):
        if request not in self._unanswered[shard]:
            return
        call, _ = self._unanswered[shard].pop(request)
        self.world.note(self.name, "reply", request, "from shard", shard, Code(status).name)
        if status and status not in call.tolerated:
            excused = self._on_refusal and self._on_refusal(self, Code(status))
            assert excused, f"{self.name} was refused with {Code(status).name}: {body.decode()}"
            return
        call.replies[shard] = Code(status) if status else body
        call.waiting -= 1
        if not call.waiting and call.then:
            call.then(call.replies)
