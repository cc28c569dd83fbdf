"""One request to every shard, and what has come of it."""

from libc.stdint cimport uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free


cdef class Call:
    """`done` once every shard has answered, or `refused_by` one (otherwise -1).

    The driver writes into a call until then, or until it is cancelled.
    """

    def __cinit__(self, uint32_t shards):
        cdef size_t shard
        self.parts = <Part*>calloc(shards, sizeof(Part))
        if not self.parts:
            raise MemoryError
        self.count = shards
        self.refused_by = -1
        for shard in range(shards):
            self.parts[shard].node.init(&self.parts[shard])

    def __dealloc__(self):
        cdef size_t shard
        for shard in range(self.count):
            free(self.parts[shard].reply)
        free(self.parts)

    cdef bint has_reached(self, Stage stage) noexcept nogil:
        """Whether every part has come this far. A refusal ends the call whatever the others do."""
        cdef bint reached = True
        cdef size_t shard
        for shard in range(self.count):
            if self.parts[shard].status:
                self.refused_by = shard
                return True
            reached &= <int>self.parts[shard].stage >= <int>stage
        return reached

    def reply(self, size_t shard):
        cdef Part* part = &self.parts[shard]
        return part.reply[:part.reply_bytes] if part.reply else b""

    def status(self, size_t shard):
        return self.parts[shard].status

    def unanswered(self):
        return [s for s in range(self.count) if self.parts[<size_t>s].stage != Stage.ANSWERED]


def call_with_bytes(uint16_t op, list bodies, tables=None, uint64_t ticket=0):
    """Sends each shard its body. A shard whose body is None is not asked."""
    cdef Call call = Call(len(bodies))
    cdef Part* part
    cdef size_t shard
    call.borrowed = tuple(bodies)
    for shard, body in enumerate(bodies):
        part = &call.parts[shard]
        if body is None:
            part.stage = Stage.ANSWERED
            continue
        part.shape, part.keys, part.rows = Shape.BYTES, <bytes?>body, len(body)
        part.frame.op, part.frame.ticket = op, ticket
        part.frame.table = tables[shard] if tables else 0
    return call
