cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from csrc.base cimport Array
from csrc.kernels cimport Magnitude
from stepwire.client.rpc._call cimport Call, ShardRequest, Shape
from stepwire.client.rpc._packing cimport Packer
from stepwire.wire.native cimport WireHeader

ctypedef struct Shard:
    uint64_t session
    size_t chunk_bytes, frame_bytes

ctypedef struct Layout:
    uint32_t dim
    bint by_hash, is_dense
    uint64_t mark  # The mark of the table's lineage.


@cython.final
cdef class Route:
    cdef Array[Shard] shards
    cdef Array[Layout] layouts
    cdef Array[uint64_t] ids  # Each table has an id on every shard.
    cdef size_t count, keys_max
    cdef dict positions, loans
    cdef list names
    cdef Packer packer
    cdef uint64_t ticket  # The ticket is 0 until the route has a seat.
    cdef WireHeader header

    cpdef Call pull(
        self, keys, out, bint by_name, int64_t step=*, bint own_keys=*, bint initial=*,
        bint has_base=*,
    )
    cpdef Call submit(
        self, keys, grads, bint by_name, int64_t step, dict rates, uint16_t earlier_steps=*
    )

    cdef Call list_pull(self, keys, out, bint by_name)
    cdef Call list_step(self, keys, grads, bint by_name)
    cdef size_t position_of(self, name) except? 0
    cdef cnp.ndarray add_pull(self, Call call, size_t position, given_keys, out)
    cdef cnp.ndarray add_batch(self, Call call, size_t position, given_keys, given_grads)
    cdef add(self, Call call, size_t position, cnp.ndarray keys, cnp.ndarray floats)
    cdef Magnitude pack_step(self, Call call) except -1
    cdef Magnitude checked_peak(self, Call call) except -1
    cdef check_finite(self, Call call)
    cdef dict flat_arrays(self, Call call, bint copies_floats)
    cdef address(self, Call call, Shape shape, uint16_t op, int64_t step)
    cdef plan_chunks(self, ShardRequest* request, const Shard* shard)
