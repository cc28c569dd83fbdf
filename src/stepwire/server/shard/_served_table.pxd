from libc.stdint cimport uint64_t

from csrc.base cimport Buffer, Node
from stepwire.coordinator._steps cimport Steps
from stepwire.server.shard._journal cimport Journal
from stepwire.server.shard._stopwatch cimport Stopwatch
from stepwire.server.net._connection cimport ClientConnection, PendingRequest
from stepwire.server.shard._pulls cimport ServedRows
from stepwire.wire.native cimport Directory, Frame, WireHeader


cdef class ServedTable:
    cdef readonly uint64_t id
    cdef readonly object settings
    cdef readonly str group
    cdef readonly object store
    cdef public uint64_t load  # Stands for the load that last replaced the table, or 0.
    cdef readonly Steps steps
    cdef readonly object opens
    cdef readonly Stopwatch stopwatch
    cdef readonly bint dropped
    cdef ServedRows rows
    cdef Journal journal
    cdef Node parked
    cdef uint64_t reviewed_changes
    cdef dict watchers
    cdef bint watched
    cdef bint has_led  # It has had a live session that leaves something to tidy.

    cdef void take_payload(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil
    cdef void take_pull(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil
    cdef void take_session_pull(
        self, ClientConnection connection, Frame* frame, Buffer** body
    ) noexcept nogil
    cdef bint list_sections(self, PendingRequest* pull, const Directory* directory) noexcept nogil
    cdef void resume_seat(
        self, ClientConnection connection, Frame* frame, WireHeader* header
    ) noexcept nogil
    cdef void park(self, ClientConnection connection, PendingRequest* request) noexcept nogil
    cdef void review(self, ClientConnection connection, PendingRequest* request) noexcept nogil
    cdef void review_parked(self) noexcept nogil
    cdef void tidy_after_session(self) noexcept with gil
    cdef void call_watchers(self) noexcept with gil
    cdef void refuse(
        self, ClientConnection connection, Frame* frame, int status, WireHeader* header
    ) noexcept nogil


cdef bint read_pull(
    ClientConnection connection, const Frame* frame, Buffer* body, size_t prefix, Directory* directory
) noexcept nogil
