from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t

cimport stepwire.transports.native as native
from csrc.base cimport Buffer, Node
from stepwire.coordinator._steps cimport Workspace
from stepwire.transports._links cimport Link
from stepwire.wire.native cimport WireHeader, Frame
from stepwire.wire._codes cimport Code

# One table's rows in a pull. A section is in that table's list until they have all been gathered.
ctypedef struct PullSection:
    Node by_table
    PyObject* served_table  # A ServedTable.
    size_t rows_left
    char* out  # The next row goes here, if the rows go to the client's area.
    # Unless `place` is 0, the client's card takes the rows there, and has been sent `placed_bytes`.
    uint64_t place, placed_bytes
    bint is_narrow  # The rows travel in bfloat16.

# A request that has not been answered in full. While it waits for other ranks, it is in the lists
# `parked` of its session and its connection. While its rows go out, it is in the latter's
# `streaming`.
cdef struct PendingRequest:
    Node by_session, by_connection
    PyObject* connection  # A ClientConnection.
    Buffer* memory
    Buffer* body
    Frame frame
    WireHeader header
    # The rest is for a pull. The sections and places are in the room that follows this struct.
    bint (*send_piece)(PendingRequest*) noexcept nogil
    PullSection* section
    PullSection* sections_end
    const uint64_t* keys
    size_t bytes_left
    uint32_t* places  # The next `located` keys have their rows at these places.
    size_t located
    bint has_places
    bint is_encoded  # The rows are narrowed, kept or sent as patches.
    Buffer* base  # The reply patches these rows, unless this is NULL.
    Buffer* kept  # The reply is copied here, if it is to be kept.
    size_t sent_bytes  # So many bytes of the reply have gone out, or been patched.

cdef enum:
    # A base is kept for one step, so few are in use at once.
    BASES_MAX = 16
    # No client says that it has given a base up, so one goes after so many of the loop's ticks.
    BASE_TICKS_MAX = 10

# A pull that has been answered, and that a later one may name.
ctypedef struct Base:
    uint64_t request
    Buffer* body
    Buffer* rows
    int ticks


cdef class ClientConnection:
    cdef Link owner
    cdef native.Link* link
    cdef Workspace workspace
    cdef readonly uint64_t number
    cdef readonly dict seats
    cdef readonly bint dropped
    cdef readonly str fault
    cdef readonly str read_only  # Why the client may change nothing, or None.
    cdef size_t backlog_bytes_max
    cdef size_t backlog_bytes
    cdef Buffer* incoming
    cdef bytes long_body  # A long request off the data path is read into this, not `incoming`.
    cdef char* destination  # The body is being read to here.
    cdef uint64_t refused_step  # The other chunks of this request get no reply.
    cdef Node parked, streaming
    cdef Base[BASES_MAX] bases
    cdef size_t bases_kept

    # Only the loop uses the rest.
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
    cdef void keep_base(self, Base base) noexcept nogil
    cdef Base take_base(self, uint64_t request) noexcept nogil
    cdef void age_bases(self, int ticks) noexcept nogil
    cdef void release_all(self) noexcept nogil
