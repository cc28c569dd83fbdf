cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from csrc.kernels cimport Magnitude
from csrc.shard cimport TableSplit
from stepwire.client.rpc._call cimport Call, ShardRequest


@cython.final
cdef class Split:
    cdef cnp.ndarray memory
    cdef TableSplit* tables
    cdef uint64_t* positions  # Each table has its position in the route here.
    cdef size_t count, given, travelling

    cdef fill(self, const ShardRequest* listed, size_t shards, bint finds_repeats)
    cdef bint is_of(self, const ShardRequest* listed) noexcept
    cdef bint has_many_repeats(self) noexcept


@cython.final
cdef class Packer:
    cdef object buffers
    cdef size_t shards, searches_to_skip
    cdef bint has_seat, is_narrow, shares
    cdef Split latest, earlier

    cdef bint pack_pull(self, Call call, bint may_share) except -1
    cdef Split split_of_step(self, Call call)
    cdef bint is_in_place(self, const ShardRequest* listed) except -1
    cdef Split plain_split(self, Call call)
    cdef Magnitude pack_step(self, Call call, Split split) except -1
    cdef Split split_of(self, const ShardRequest* listed, bint is_needed)
    cdef char* take_room(self, Call call, Split split, bint is_shared) except NULL
    cdef void deal(self, Call call, Split split) noexcept
