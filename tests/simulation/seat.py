"""A model client's seat on one table, in any mode."""

import struct

import numpy as np

from stepwire.wire import Kind
from stepwire.wire._codes import Op
from stepwire.wire._messages import Open, Opened, TableReply, TableRequest, decode, encode
from tests.simulation.wire import frame

HEADER = struct.Struct("<Qq7IfII")


def find_table(process, workload):
    shards, fields = len(process.job.shards), workload.settings.to_json()
    requests = [TableRequest(workload.name, each, shards, "", fields) for each in range(shards)]
    replies = yield process.call(Op.TABLE, [[encode(request)] for request in requests])
    return [decode(reply, TableReply).table for reply in replies]


class Seat:
    def __init__(self, process, workload, ids, terms, rank):
        self.process, self.workload, self.ids = process, workload, ids
        self.terms, self.rank, self.dim = terms, rank, workload.settings.dim
        self.ticket, self.shards = 0, range(len(ids))

    def open(self, step=None):
        opened = yield from self._open(Open(self.terms, self.rank, self.process.id, step))
        if self.terms.mode != "sync" and len({each.series for each in opened}) > 1:
            yield self.bare(Kind.QUERY, 0)
            self.process.world.seen["count begun anew"] += 1
            request = Open(self.terms, self.rank, self.process.id, step, self.ticket)
            opened = yield from self._open(request)
        self.counts = {each.clock if self.terms.mode == "sync" else each.steps for each in opened}
        self.process.world.seen["shards apart"] += len(self.counts) > 1
        self.process.resumes[self] = [
            frame(Op.COMMIT, self._header(shard, Kind.QUERY, 0), 0, self.ids[shard], self.ticket)
            for shard in self.shards
        ]

    def close(self, step):
        del self.process.resumes[self]
        yield self.bare(Kind.CLOSE, step)

    def bare(self, kind, step):
        return self._call(Op.COMMIT, [[self._header(shard, kind, step)] for shard in self.shards])

    def start_pull(self, keys, step):
        shares = [keys[keys % len(self.ids) == shard] for shard in self.shards]
        bodies = [
            [self._header(shard, Kind.QUERY, step) + share.tobytes()] * bool(len(share))
            for shard, share in enumerate(shares)
        ]
        return self._call(Op.PULL_SESSION, bodies)

    def rows(self, keys, replies):
        rows = np.empty((len(keys), self.dim), np.float32)
        for shard, reply in enumerate(replies):
            if reply is not None:
                share = np.frombuffer(reply, np.float32).reshape(-1, self.dim)
                rows[keys % len(self.ids) == shard] = share
        return rows

    def submit(self, keys, grads, step, rate, merged=0):
        size, bodies = self.process.job.plan.chunk_rows, []
        for shard in self.shards:
            own = keys % len(self.ids) == shard
            share, floats = keys[own], grads[own]
            starts = range(0, max(len(share), 1), size)
            bodies.append([])
            for chunk, at in enumerate(starts):
                some = share[at : at + size]
                header = self._header(shard, Kind.SUBMIT, step, len(some), chunk, len(starts), rate)
                bodies[shard].append(header + some.tobytes() + floats[at : at + size].tobytes())
        return self._call(Op.COMMIT, bodies, merged)

    def _open(self, request):
        self.process.resumes.pop(self, None)
        self.ticket = self.process.job.new_id()
        replies = yield self._call(Op.OPEN, [[encode(request)]] * len(self.ids))
        opened = [decode(reply, Opened) for reply in replies]
        self.sessions = [each.session for each in opened]
        return opened

    def _call(self, op, bodies, merged=0):
        return self.process.call(op, bodies, self.ids, self.ticket, merged)

    def _header(self, shard, kind, step, rows=0, chunk=0, chunks=1, rate=0.0):
        fields = self.rank, self.terms.world, self.dim, rows, chunk, chunks, kind
        return HEADER.pack(self.sessions[shard], step, *fields, rate, self.terms.divisor, 1)
