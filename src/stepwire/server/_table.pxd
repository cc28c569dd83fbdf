from libc.stdint cimport uint64_t

from csrc.base cimport Buffer, Node
from stepwire.coordinator._seats cimport SeatedSteps
from stepwire.server._connection cimport Connection, Request
from stepwire.server._rows cimport ServedRows
from stepwire.server._stopwatch cimport Stopwatch
from stepwire.wire._codec cimport Commit, Frame
from stepwire.wire._codes cimport Code


cdef class ServedTable:
    cdef readonly uint64_t id
    cdef readonly object settings
    cdef readonly str group
    cdef readonly object store
    cdef public uint64_t load  # Stands for the load that last replaced the table, or 0.
    cdef readonly SeatedSteps steps
    cdef readonly Stopwatch stopwatch
    cdef readonly bint dropped
    cdef ServedRows rows
    cdef Node parked
    cdef uint64_t settled_changes
    cdef dict watchers
    cdef bint watched

    cdef void take_payload(self, Connection connection, Frame* frame, Buffer** body) noexcept nogil
    cdef void take_pull(self, Connection connection, Frame* frame, Buffer** body) noexcept nogil
    cdef void resume_seat(self, Connection connection, Frame* frame, Commit* header) noexcept nogil
    cdef void park(self, Connection connection, Request* request) noexcept nogil
    cdef void review(self, Connection connection, Request* request) noexcept nogil
    cdef void review_parked(self) noexcept nogil
    cdef void call_watchers(self) noexcept with gil
    cdef void refuse(
        self, Connection connection, Frame* frame, Code code, Commit* header
    ) noexcept nogil
