cimport numpy as cnp
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from csrc.base cimport Array
from csrc.kernels cimport Magnitude
from stepwire.client.rpc._call cimport Call, ShardRequest, Shape
from stepwire.wire.native cimport WireHeader

ctypedef struct Shard:
    uint64_t session
    size_t chunk_bytes, frame_bytes

ctypedef struct Layout:
    uint32_t dim
    bint by_hash


cdef class Route:
    cdef Array[Shard] shards
    cdef Array[Layout] layouts
    cdef Array[uint64_t] ids  # Each table's on every shard.
    cdef size_t count, keys_max
    cdef dict positions
    cdef str only_name
    cdef uint64_t ticket
    cdef WireHeader header

    cpdef Call pull(self, keys, out, uint16_t op, int64_t step=*, bint own_keys=*)
    cpdef Call pull_tables(
        self, keys, out, uint16_t op, int64_t step=*, bint own_keys=*, bint initial=*
    )
    cpdef Call submit(self, keys, grads, int64_t step, dict rates)
    cpdef Call submit_tables(self, batches, int64_t step, dict rates, uint16_t earlier_steps=*)

    cdef dict checked_names(self, given, str what)
    cdef size_t position_of(self, name) except? 0
    cdef cnp.ndarray checked_keys_to_pull(self, keys)
    cdef tuple checked_batch_of(self, name, batch, Magnitude* peak)
    cdef tuple checked_pull_of(self, name, keys, dict outs)
    cdef void add(
        self, Call call, size_t position, cnp.ndarray keys, cnp.ndarray floats, float rate
    ) noexcept
    cdef finish_pull(self, Call call, uint16_t op, int64_t step, bint own_keys, bint initial)
    cdef finish_submit(self, Call call, int64_t step, uint16_t earlier_steps)
    cdef address(self, Call call, Shape shape, uint16_t op, int64_t step, bint own_keys)
    cdef void group_by_shard(self, Call call, size_t total, char* room) noexcept nogil
    cdef plan_chunks(self, ShardRequest* request, const Shard* shard)
