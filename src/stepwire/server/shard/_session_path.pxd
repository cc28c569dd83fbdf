from csrc.base cimport Buffer
from stepwire.server.net._connection cimport ClientConnection, PendingRequest
from stepwire.server.shard._served_table cimport ServedTable
from stepwire.wire.native cimport Directory, Frame, WireHeader


cdef void take_payload(
    ServedTable lead, ClientConnection connection, Frame* frame, WireHeader* header,
    const Directory* directory, Buffer** body,
) noexcept nogil
cdef void take_session_pull(
    ServedTable lead, ClientConnection connection, PendingRequest* pull, const Directory* directory
) noexcept nogil
cpdef void send_ready_replies(ServedTable lead) noexcept nogil
