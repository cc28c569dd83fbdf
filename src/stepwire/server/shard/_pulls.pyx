"""Gathers a pull's rows straight into its reply, as fast as its client takes them.

A pull is still atomic: before any row of a table changes, finish_pulls() gathers the rest of every
pull that has yet to read that table into its connection's backlog.
"""

from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from csrc.base cimport Buffer, span
from csrc.kernels cimport kInfiniteIfNarrowed, narrow
from csrc.ring cimport PeerArea
from csrc.shard cimport make_patch, patch_bytes_max
from csrc.table cimport Table, TablePull, gather, locate
from stepwire.server.net._connection cimport (
    BASES_MAX, Base, ClientConnection, PendingRequest, PullSection
)
from stepwire.server.shard._served_table cimport ServedTable
from stepwire.wire._codes cimport Code, Op
from stepwire.wire.native cimport IS_BASE, IS_PLACED, Directory, Frame

cdef enum:
    # Small pieces let the reader copy one while we gather the next, but a socket pays for each.
    RING_PIECE_BYTES = 32 << 10
    SOCKET_PIECE_BYTES = 255 << 10
    # A long pull goes in pieces that the helper threads can share, yet keep in their caches.
    LONG_PULL_BYTES = 256 << 10
    PIECE_BYTES_MAX = 512 << 10
    IN_PLACE_PIECE_BYTES = 16 << 20
    # Keys are looked up this many at a time, which holds the loop for a millisecond or two.
    LOCATED_KEYS_MAX = 128 << 10


cdef PendingRequest* keep_pull(
    ClientConnection connection, const Frame* frame, Buffer** body, const Directory* directory
) noexcept nogil:
    """Takes a pull that has no sections yet. Returns NULL if it has been refused instead."""
    cdef size_t room = directory.count * sizeof(PullSection)
    room += min(directory.rows, <uint64_t>LOCATED_KEYS_MAX) * sizeof(uint32_t)
    cdef PendingRequest* pull = connection.keep(frame, body, room)
    if pull:
        pull.section = pull.sections_end = <PullSection*>(pull + 1)
        pull.keys, pull.bytes_left, pull.located = directory.keys, 0, 0
        pull.send_piece, pull.sent_bytes = send_piece, 0
        pull.has_places = directory.places != NULL
        pull.is_encoded = <Op>frame.op == Op.PULL_SESSION and frame.status != 0
    return pull


cdef bint add_section(
    PendingRequest* pull, ServedTable table, const Directory* directory, size_t position,
    bint is_narrow,
) noexcept nogil:
    """Gives the pull its next section. False if the section's place is outside the area."""
    cdef size_t rows = directory.sections[position].rows
    cdef size_t size = rows * table.dim * sizeof(float)
    if not rows:
        return True
    cdef PeerArea* area = (<ClientConnection>pull.connection).link.stream.area.get()
    cdef PullSection* section = pull.sections_end
    section.out = NULL
    section.place = section.placed_bytes = 0
    if directory.places and (<ClientConnection>pull.connection).link.stream.can_pin_area:
        section.place = 0 if is_narrow else directory.places[position]
    elif directory.places:
        if area and not is_narrow:
            section.out = area.at(directory.places[position], size)
        if not section.out:
            return False
    section.by_table.init(pull)
    section.served_table, section.rows_left = <PyObject*>table, rows
    section.is_narrow = is_narrow
    pull.is_encoded |= is_narrow
    pull.sections_end += 1
    pull.bytes_left += size
    return True


cdef void start_pull(ClientConnection connection, PendingRequest* pull) noexcept nogil:
    cdef PullSection* section = pull.section
    while section != pull.sections_end:
        (<ServedTable>section.served_table).streaming.append(&section.by_table)
        section += 1
    pull.by_session.leave()
    connection.streaming.append(&pull.by_connection)
    connection.wake()


cpdef void finish_pulls(ServedTable table) noexcept nogil:
    cdef PendingRequest* pull
    while not table.streaming.alone():
        pull = <PendingRequest*>table.streaming.first()
        finish_pull(<ClientConnection>pull.connection, pull)


cdef bint send_piece(PendingRequest* pull) noexcept nogil:
    """Sends one frame of rows. True if that ends the pull, which is then released."""
    if pull.bytes_left and pull.section.out:
        return write_in_place(<ClientConnection>pull.connection, pull)
    return send_copy(<ClientConnection>pull.connection, pull)


cdef bint send_copy(ClientConnection connection, PendingRequest* pull) noexcept nogil:
    cdef size_t piece_bytes = SOCKET_PIECE_BYTES
    if connection.link.stream.in_memory:
        piece_bytes = RING_PIECE_BYTES
    if pull.bytes_left > LONG_PULL_BYTES:
        piece_bytes = min(max(piece_bytes, pull.bytes_left // 2), <size_t>PIECE_BYTES_MAX)
    if pull.has_places and pull.bytes_left:  # A frame can go to only one place.
        piece_bytes = min(piece_bytes, pull.section.rows_left * row_bytes_of(pull.section))
    cdef size_t size = whole_rows(pull, piece_bytes)
    if not connection.link.failure and (
        post_encoded(connection, pull, size) if pull.is_encoded
        else post_plain(connection, pull, size)
    ):
        pull.bytes_left -= size
        if pull.bytes_left:
            return False
        if pull.kept:
            pull.kept.size = pull.sent_bytes
            connection.backlog_bytes -= pull.body.capacity
            connection.keep_base(Base(pull.frame.request, pull.body, pull.kept, 0))
            pull.body = pull.kept = NULL
    connection.release(pull)
    return True


cdef bint post_plain(ClientConnection connection, PendingRequest* pull, size_t size) noexcept nogil:
    cdef PullSection* section = pull.section
    cdef char* out = connection.link.claim(size)
    if not (out and fill(connection, pull, out, size)):
        return False
    post_rows(connection, section, Frame(size, pull.frame.op, 0, pull.frame.request, 0, 0))
    return True


cdef void post_rows(ClientConnection connection, PullSection* section, Frame frame) noexcept nogil:
    if not (frame.length and section and section.place):
        connection.link.post(frame)
        return
    frame.table = IS_PLACED
    connection.link.post_diverted(frame, section.place, section.placed_bytes)
    section.placed_bytes += frame.length


cdef bint post_encoded(
    ClientConnection connection, PendingRequest* pull, size_t size
) noexcept nogil:
    """A base that cannot be kept only costs the client more bytes."""
    if pull.frame.status == IS_BASE and not (pull.sent_bytes or pull.kept):
        if pull.bytes_left + pull.body.size <= connection.backlog_bytes_max // BASES_MAX:
            pull.kept = connection.workspace.shared.pool.take(pull.bytes_left)
    cdef PullSection* section = pull.section
    if pull.base:  # The request is its base's, whose places have been closed.
        section = NULL
    # The rows are gathered after the room for their patch, and the frame ends before them.
    cdef size_t patch_room = patch_bytes_max(size) if pull.base else 0
    cdef char* out = connection.link.claim(patch_room + size)
    if not (out and fill_as_sent(connection, pull, out + patch_room, &size)):
        return False
    cdef Frame frame = Frame(size, pull.frame.op, 0, pull.frame.request, 0, 0)
    cdef const char* rows = out + patch_room
    if pull.kept:
        memcpy(pull.kept.bytes() + pull.sent_bytes, rows, size)
    if pull.base and pull.sent_bytes + size <= pull.base.size:
        frame.length = make_patch(pull.base.bytes() + pull.sent_bytes, rows, size, out)
        frame.tag = size
    elif pull.base:  # The base was of another session, with other tables.
        memcpy(out, rows, size)
    post_rows(connection, section, frame)
    pull.sent_bytes += size
    return True


cdef bint fill_as_sent(
    ClientConnection connection, PendingRequest* pull, char* out, size_t* size
) noexcept nogil:
    """As fill(), but narrows the rows that travel so, and leaves in `size` what they all take."""
    cdef size_t taken, left = size[0]
    cdef PullSection* section
    size[0] = 0
    while left:
        section = pull.section
        taken = min(left, pull.section.rows_left * row_bytes_of(pull.section))
        if not fill(connection, pull, out, taken):
            return False
        left -= taken
        if section.is_narrow:
            if narrow(out, taken // sizeof(float), out) >= kInfiniteIfNarrowed:
                refuse_to_narrow(connection, pull, <ServedTable>section.served_table)
                return False
            taken //= 2
        out += taken
        size[0] += taken
    return True


cdef void refuse_to_narrow(
    ClientConnection connection, PendingRequest* pull, ServedTable table
) noexcept with gil:
    cause = f"a row of table {table.name!r} has a value that bfloat16 cannot hold"
    connection.refuse(pull.frame, Code.NOT_FINITE, f"{cause}; use wire='float32'")


cdef bint write_in_place(ClientConnection connection, PendingRequest* pull) noexcept nogil:
    """Writes rows into the client's area. An empty frame follows the last row."""
    cdef size_t size = whole_rows(pull, IN_PLACE_PIECE_BYTES)
    if not connection.link.failure:
        fill(connection, pull, NULL, size)
        connection.link.moved_bytes += size  # These bytes count towards the connection's turn.
        connection.workspace.shared.threads.profile.bytes_in_place += size
        pull.bytes_left -= size
        if pull.bytes_left:
            return False
        connection.send(Frame(0, pull.frame.op, 0, pull.frame.request, 0, 0), NULL)
    connection.release(pull)
    return True


cdef inline size_t row_bytes_of(const PullSection* section) noexcept nogil:
    return (<ServedTable>section.served_table).dim * sizeof(float)


cdef inline Table* table_of(const PullSection* section) noexcept nogil:
    return (<ServedTable>section.served_table).store.table


cdef size_t whole_rows(const PendingRequest* pull, size_t piece_bytes) noexcept nogil:
    """The bytes of as many of the next rows as fit a piece, and of at least one."""
    if pull.bytes_left <= piece_bytes:
        return pull.bytes_left
    cdef const PullSection* section = pull.section
    cdef size_t row_bytes, taken = 0
    while True:
        row_bytes = row_bytes_of(section)
        if taken + section.rows_left * row_bytes > piece_bytes:
            taken += (piece_bytes - taken) // row_bytes * row_bytes
            return taken if taken else row_bytes
        taken += section.rows_left * row_bytes
        section += 1


cdef bint fill(
    ClientConnection connection, PendingRequest* pull, char* out, size_t size
) noexcept nogil:
    """Without `out`, rows go to their sections' places. False if the pull has been refused."""
    cdef bint is_in_session = <Op>pull.frame.op == Op.PULL_SESSION
    cdef bint initial = is_in_session or pull.frame.status != 0
    cdef size_t written
    while size:
        if (<ServedTable>pull.section.served_table).can_reserve:
            if not pull.located:
                locate_next(pull, is_in_session)
            written = gather_located(pull, initial, out, size)
        else:
            written = ask_store(connection, pull, initial, out, size)
        if not written:
            return False
        size -= written
        if out:
            out += written
    return True


cdef void locate_next(PendingRequest* pull, bint for_step) noexcept nogil:
    cdef TablePull parts[TABLES_AT_ONCE]
    cdef PullSection* section = pull.section
    cdef size_t rows, count = 0
    pull.places = <uint32_t*>pull.sections_end
    while section != pull.sections_end and count < TABLES_AT_ONCE:
        rows = min(section.rows_left, LOCATED_KEYS_MAX - pull.located)
        if not rows:
            break
        parts[count] = TablePull(
            table_of(section), pull.keys + pull.located, rows,
            pull.places + pull.located, NULL,
        )
        pull.located += rows
        section += 1
        count += 1
    locate(span[TablePull](parts, count), for_step)


cdef size_t gather_located(
    PendingRequest* pull, bint initial, char* out, size_t size
) noexcept nogil:
    """Returns how many bytes it has written."""
    cdef TablePull parts[TABLES_AT_ONCE]
    cdef size_t rows, row_bytes, count = 0, written = 0
    while written != size and pull.located:
        row_bytes = row_bytes_of(pull.section)
        rows = min(pull.located, pull.section.rows_left, (size - written) // row_bytes)
        parts[count] = TablePull(
            table_of(pull.section), pull.keys, rows, pull.places,
            pull.section.out,
        )
        if out:
            parts[count].out = out + written
        count += 1
        pull.places += rows
        pull.located -= rows
        written += pass_rows(pull, rows)
    gather(span[TablePull](parts, count), initial)
    return written


cdef size_t ask_store(
    ClientConnection connection, PendingRequest* pull, bint initial, char* out, size_t size
) noexcept nogil:
    """Returns how many bytes of one table it has written, or 0 if the store has failed."""
    cdef size_t row_bytes = row_bytes_of(pull.section)
    cdef size_t rows = min(pull.section.rows_left, size // row_bytes)
    cdef PyObject* table = pull.section.served_table
    cdef Code code = (<ServedTable>table).store.pull(pull.keys, rows, initial, out)
    if code == Code.OK:
        return pass_rows(pull, rows)
    with gil:
        connection.refuse(pull.frame, code, (<ServedTable>table).store.failure)
    return 0


cdef size_t pass_rows(PendingRequest* pull, size_t rows) noexcept nogil:
    """Moves past some rows of the present section, and returns their bytes."""
    cdef size_t size = rows * row_bytes_of(pull.section)
    if pull.section.out:
        pull.section.out += size
    pull.keys += rows
    pull.section.rows_left -= rows
    if not pull.section.rows_left:
        pull.section.by_table.leave()
        pull.section += 1
    return size


cdef void finish_pull(ClientConnection connection, PendingRequest* pull) noexcept nogil:
    connection.wake()
    cdef size_t backlog = connection.link.unsent_bytes() + pull.bytes_left
    if pull.section.out or backlog <= connection.backlog_bytes_max:
        while not send_piece(pull):
            pass
        return
    with gil:
        connection.refuse(
            pull.frame,
            Code.LIMIT_EXCEEDED,
            f"the table had to change while {pull.bytes_left:,} bytes of this pull were unread, "
            f"and the server keeps at most {connection.backlog_bytes_max:,} for a client; pull "
            "fewer keys at a time, or raise the server's limit backlog_bytes",
        )
    connection.release(pull)
