from libc.stdint cimport uint64_t
from posix.uio cimport iovec

cimport stepwire.transports.native as native
from csrc.base cimport Array, Node
from stepwire.client.rpc._area cimport Area
from stepwire.client.rpc._call cimport Piece, ShardRequest
from stepwire.transports._links cimport Link
from stepwire.wire.native cimport Section


cdef class Channel:
    cdef Link owner
    cdef native.Link* link
    cdef bint usable
    cdef uint64_t last_request
    cdef Node unsent, sent
    cdef Node orphans  # These requests were given up, and the server may yet use their memory.

    cdef Area area
    cdef ShardRequest offer  # The area is offered on each link. A `status` is a refusal.

    # The next fields are for the frame that is being written.
    cdef Array[uint64_t] places
    cdef Array[Piece] outgoing
    cdef Array[Section] sections
    cdef Array[char] directory
    cdef Array[iovec] sources

    # The next fields are for the frame that is being read.
    cdef ShardRequest* receiving
    cdef Array[Piece] incoming
    cdef Array[iovec] targets
    cdef iovec* next_target
    cdef iovec* targets_end
    cdef Array[char] patch

    cdef void enqueue(self, ShardRequest* request) noexcept nogil
    cdef void withdraw(self, ShardRequest* request) noexcept nogil
    cdef void requeue(self, ShardRequest* request) noexcept nogil
    cdef void abandon(self, ShardRequest* request) noexcept nogil
    cdef void orphan(self, ShardRequest* request) noexcept nogil
    cdef void forget_old_link(self) noexcept nogil
    cdef bint is_busy(self) noexcept nogil
    cdef bint pump(self) noexcept nogil
    cdef int prepare_sleep(self) noexcept nogil

    cdef void send(self) noexcept nogil
    cdef void post_frame(self, ShardRequest* request) noexcept nogil
    cdef bint may_use_area(self, const ShardRequest* request) noexcept nogil
    cdef bint open_places(self, const ShardRequest* request) noexcept nogil
    cdef bint close_places(self, const ShardRequest* request) noexcept nogil
    cdef void post_chunk(self, ShardRequest* request) noexcept nogil
    cdef void post_pieces(
        self, const ShardRequest* request, const Piece* pieces, size_t count
    ) noexcept nogil
    cdef bint list_keys(self, const Piece* pieces, size_t count, bint in_place) noexcept nogil
    cdef bint receive(self) noexcept nogil
    cdef ShardRequest* find(self, uint64_t id) noexcept nogil
    cdef bint receive_reply(self, ShardRequest* request) noexcept nogil
    cdef bint receive_in_place(self, ShardRequest* request) noexcept nogil
    cdef void plan_rows(self, ShardRequest* request) noexcept nogil
    cdef bint receive_rows(self, ShardRequest* request) noexcept nogil
    cdef void conclude(self, ShardRequest* request) noexcept nogil
    cdef void rewind(self) noexcept nogil
