from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t

cimport stepwire.transports.native as native
from csrc.base cimport Buffer, Node
from stepwire.coordinator._steps cimport Workspace
from stepwire.transports._links cimport Link
from stepwire.wire.native cimport WireHeader, Frame
from stepwire.wire._codes cimport Code

# One table's rows in a pull. It is in that table's list until they have all been gathered.
ctypedef struct PullSection:
    Node by_table
    PyObject* rows
    size_t rows_left
    char* out  # Where its next row goes, if that is in the client's area.

# A request that has not been answered in full. While it waits for other ranks, it is in the lists
# `parked` of its session and its connection. While its rows go out, it is in the latter's
# `streaming`.
ctypedef struct PendingRequest:
    Node by_session, by_connection
    PyObject* connection
    Buffer* memory
    Buffer* body
    Frame frame
    WireHeader header
    # The rest is for a pull. The sections and places are in the room that follows this struct.
    PullSection* section
    PullSection* sections_end
    const uint64_t* keys
    size_t bytes_left
    uint32_t* places  # Of the next `located` keys.
    size_t located


cdef class ClientConnection:
    cdef Link owner
    cdef native.Link* link
    cdef Workspace workspace
    cdef readonly uint64_t number
    cdef readonly dict seats
    cdef readonly bint dropped
    cdef readonly str fault
    cdef readonly str read_only  # If it may change nothing, this says why.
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

    cdef void wake(self) noexcept nogil
    cdef void send(self, Frame frame, const char* body) noexcept nogil
    cdef void answer(self, Frame frame, int64_t committed, uint64_t epoch) noexcept nogil
    cdef void refuse(self, Frame frame, Code code, str message) noexcept
    cdef void refuse_with(self, Frame frame, int status, const char* message) noexcept with gil
    cdef void break_off(self, str fault) noexcept
    cdef PendingRequest* keep(self, const Frame* frame, Buffer** body, size_t room) noexcept nogil
    cdef void release(self, PendingRequest* request) noexcept nogil
    cdef void release_all(self) noexcept nogil
