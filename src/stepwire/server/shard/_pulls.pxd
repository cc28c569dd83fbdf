from csrc.base cimport Buffer
from stepwire.server.net._connection cimport ClientConnection, PendingRequest
from stepwire.server.shard._served_table cimport ServedTable
from stepwire.wire.native cimport Directory, Frame

cdef enum:
    TABLES_AT_ONCE = 256


cdef PendingRequest* keep_pull(
    ClientConnection connection, const Frame* frame, Buffer** body, const Directory* directory
) noexcept nogil
cdef bint add_section(
    PendingRequest* pull, ServedTable table, const Directory* directory, size_t position,
    bint is_narrow,
) noexcept nogil
cdef void start_pull(ClientConnection connection, PendingRequest* pull) noexcept nogil
cpdef void finish_pulls(ServedTable table) noexcept nogil
