from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.base cimport Buffer, Node
from stepwire.coordinator._steps cimport Workspace
from stepwire.transports._link cimport Link
from stepwire.wire._codec cimport Commit, Frame
from stepwire.wire._codes cimport Code

# A request that has not been answered in full. It is in one list of its table and one of its
# connection: `parked` while it waits for other ranks, `streaming` while its rows go out.
ctypedef struct Request:
    Node by_table, by_connection
    PyObject* rows
    PyObject* connection
    Buffer* memory
    Buffer* body
    Frame frame
    Commit header
    const uint64_t* keys
    size_t rows_left
    uint32_t* places  # Of the next `located` keys, in the room that follows this struct.
    size_t located


cdef class Connection:
    cdef Link link
    cdef Workspace workspace
    cdef readonly uint64_t number
    cdef readonly dict seats
    cdef readonly bint dropped
    cdef readonly str fault
    cdef size_t backlog_bytes_max
    cdef size_t backlog_bytes
    cdef Buffer* incoming
    cdef bytes long_body  # In place of `incoming`, for a long request off the data path.
    cdef char* destination  # Into whichever of the two is being filled.
    cdef uint64_t refused_commit  # Its other chunks get no reply.
    cdef Node parked, streaming

    # The loop's own.
    cdef Node* awake_list
    cdef Node in_all, in_awake
    cdef int events
    cdef int64_t active_ns
    cdef uint64_t moved_at_tick
    cdef int64_t stalled_ticks

    cdef void rouse(self) noexcept nogil
    cdef void send(self, Frame frame, const char* body) noexcept nogil
    cdef void answer(self, Frame frame, int64_t committed) noexcept nogil
    cdef void refuse(self, Frame frame, Code code, str message) noexcept
    cdef void break_off(self, str fault) noexcept
    cdef Request* hold(self, const Frame* frame, Buffer** body, size_t room) noexcept nogil
    cdef void release(self, Request* request) noexcept nogil
    cdef void release_all(self) noexcept nogil
