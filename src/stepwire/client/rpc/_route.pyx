"""Turns a caller's arrays into a call: splits them among the shards, and plans the chunks."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from csrc.kernels cimport Magnitude, kInfinite, kInfiniteIfNarrowed
from stepwire.client.rpc._arrays cimport checked_grads, checked_keys, not_finite, peak_in, rows_for
from stepwire.client.rpc._call cimport (
    CHUNK_SECTIONS_MAX, Call, Cursor, Piece, ShardRequest, Shape, Stage, count_pieces, count_rows,
    row_bytes_of, take_rows,
)
from stepwire.client.rpc._loans cimport check_not_lent
from stepwire.client.rpc._packing cimport Packer, Split
from stepwire.wire._codes cimport Code, Op
from stepwire.wire.native cimport (
    CHUNKS_LIMIT, HEADER_BYTES, KEY_BYTES, QUERY, SUBMIT, WireHeader, directory_bytes,
    encode_header,
)

from collections.abc import Mapping

import numpy as np

from stepwire.wire._errors import StepwireError, error

cnp.import_array()


@cython.final
cdef class Route:
    """The way to some tables' shards and, after take_seat(), to one seat of a session on them.

    In a call `by_name`, the caller gives and gets mappings from tables' names. In any other call
    the route has one table, and the caller gives and gets that table's arrays.
    """

    def __cinit__(self, tables):
        cdef size_t position, shard
        welcomes = tables[0].cluster.welcomes
        self.count, self.positions = len(welcomes), {}
        self.loans = tables[0].cluster.loans
        self.packer = Packer(tables[0].cluster.buffers, self.count)
        self.names = [table.name for table in tables]
        if not (
            self.shards.reserve(self.count) and self.layouts.reserve(len(tables))
            and self.ids.reserve(self.count * len(tables))
        ):
            raise MemoryError
        for shard, welcome in enumerate(welcomes):
            self.shards.data()[shard] = Shard(0, welcome.chunk_bytes, welcome.frame_bytes)
            self.keys_max = max(self.keys_max, keys_that_fit(welcome.frame_bytes, 1))
        for position, table in enumerate(tables):
            self.positions[table.name], settings = position, table.settings
            self.layouts.data()[position] = Layout(
                settings.dim, settings.partition == "hash", settings.shape is not None,
                table.lineage.mark,
            )
            for shard in range(self.count):
                self.ids.data()[position * self.count + shard] = table.ids[shard]

    def take_seat(self, sessions, uint64_t ticket, uint32_t rank, terms):
        self.ticket, self.packer.has_seat, self.packer.is_narrow = ticket, True, terms.is_narrow
        self.packer.shares = self.packer.buffers.sharing_shards and not terms.is_narrow
        self.header = WireHeader(
            0, 0, rank, terms.world, self.layouts.data().dim, 0, 0, 1, QUERY, 0, terms.divisor, 1
        )
        for shard, session in enumerate(sessions):
            self.shards.data()[shard].session = session

    def bare_payload(self, size_t shard, uint32_t kind, int64_t step):
        """Returns the payload of a query or a close, which is a header alone."""
        cdef char payload[HEADER_BYTES]
        cdef WireHeader header = self.header
        header.session, header.kind, header.step = self.shards.data()[shard].session, kind, step
        encode_header(&header, payload)
        return payload[:HEADER_BYTES]

    cpdef Call pull(
        self, keys, out, bint by_name, int64_t step=0, bint own_keys=False, bint initial=False,
        bint has_base=False,
    ):
        """The rows will be in the call's `rows`. With `own_keys` the caller may reuse its keys.

        `step` and `has_base` are for a seat's pull, and `initial` for a pull with no session.
        """
        cdef Call call = self.list_pull(keys, out, by_name)
        cdef Op op = Op.PULL_SESSION if self.ticket else Op.PULL
        cdef ShardRequest* request
        cdef size_t n, shard, rows, keys_max
        if not self.packer.pack_pull(call, not has_base) and own_keys:
            copy_keys(call)
        self.address(call, Shape.PULL, <uint16_t>op, step)
        for shard in range(self.count):
            request = &call.requests[shard]
            request.frame.status = initial
            # A lone table stays, so that even a pull of no keys learns that it has been dropped.
            if count_pieces(request) > 1:
                drop_empty_pieces(request)
            rows = count_rows(request)
            keys_max = keys_that_fit(self.shards.data()[shard].frame_bytes, count_pieces(request))
            if rows > keys_max:
                raise too_many_keys(rows, keys_max)
            if not rows and self.count > 1:
                request.shape, request.stage = Shape.UNASKED, Stage.ANSWERED
            if not self.ticket and self.count > 1:  # Other shards may have had a load or an alter.
                for n in range(count_pieces(request)):
                    request.frame.tag += self.layouts.data()[request.pieces[n].table].mark
            if not self.ticket:
                name_by_id(request, self.ids.data() + shard, self.count)
        return call

    cpdef Call submit(
        self, keys, grads, bint by_name, int64_t step, dict rates, uint16_t earlier_steps=0
    ):
        """By name, `keys` maps each table to its keys and gradients, and `grads` is not used.

        An asynchronous submit also stands for the `earlier_steps` before `step`.
        """
        cdef Call call = self.list_step(keys, grads, by_name)
        cdef Piece* pieces = call.requests.pieces
        cdef size_t n, shard
        for n in range(count_pieces(call.requests)):
            pieces[n].learning_rate = rates[self.names[pieces[n].table]]
        cdef Magnitude peak = self.pack_step(call)
        self.address(call, Shape.SUBMIT, <uint16_t>Op.STEP, step)
        for shard in range(self.count):
            call.requests[shard].peak = peak
            call.requests[shard].frame.status = earlier_steps
            call.requests[shard].header.kind = SUBMIT
            self.plan_chunks(&call.requests[shard], &self.shards.data()[shard])
        return call

    def copied_batches(self, keys, grads, bint by_name):
        """Checks as submit() does, and returns flat copies of each table's keys and gradients."""
        cdef Call call = self.list_step(keys, grads, by_name)
        self.checked_peak(call)
        return self.flat_arrays(call, True)

    def checked_pull(self, keys, out, bint by_name):
        """Checks as pull() does. Returns each table's keys and rows, flat, and the result."""
        cdef Call call = self.list_pull(keys, out, by_name)
        return self.flat_arrays(call, False), call.rows

    cdef Call list_pull(self, keys, out, bint by_name):
        """Returns a call whose first shard has a piece for each table, with room for its rows."""
        cdef Call call
        if not by_name:
            call = Call.__new__(Call, self.count, 1)
            call.rows = self.add_pull(call, 0, keys, out)
            if out is not None and self.loans:
                check_not_lent(self.loans, call.rows)
            return call
        cdef dict given = checked_names(keys, "keys"), rows = {}
        cdef dict outs = None if out is None else checked_names(out, "out")
        cdef size_t position
        check_pulled(outs, given)
        call = Call.__new__(Call, self.count, len(given))
        for name, each in given.items():
            position, target = self.position_of(name), None if outs is None else outs.get(name)
            try:
                rows[name] = self.add_pull(call, position, each, target)
            except (TypeError, ValueError, StepwireError) as fault:
                name_table(fault, name)
                raise
        if outs and self.loans:
            check_not_lent(self.loans, rows)
        call.rows = rows
        return call

    cdef Call list_step(self, keys, grads, bint by_name):
        """Returns a call whose first shard has a piece for each table, with its gradients."""
        cdef Call call
        if not by_name:
            call = Call.__new__(Call, self.count, 1)
            call.rows = self.add_batch(call, 0, keys, grads)
            return call
        cdef dict given = checked_names(keys, "batches"), held = {}
        cdef size_t position
        call = Call.__new__(Call, self.count, len(given))
        for name, batch in given.items():
            position = self.position_of(name)
            try:
                if not isinstance(batch, (tuple, list)) or len(batch) != 2:
                    raise TypeError("a batch must be a pair of keys and gradients")
                held[name] = self.add_batch(call, position, batch[0], batch[1])
            except (TypeError, ValueError, StepwireError) as fault:
                name_table(fault, name)
                raise
        call.rows = held
        return call

    cdef size_t position_of(self, name) except? 0:
        position = self.positions.get(name)
        if position is None:
            raise not_in_session(name, self.positions)
        return position

    cdef cnp.ndarray add_pull(self, Call call, size_t position, given_keys, out):
        cdef cnp.ndarray keys = checked_keys(given_keys)
        cdef size_t size = cnp.PyArray_SIZE(keys)
        # What no split could fit is refused before any memory is taken for its rows.
        if size > self.count * self.keys_max:
            raise too_many_keys((size - 1) // self.count + 1, self.keys_max)
        cdef cnp.ndarray rows = rows_for(keys, out, self.layouts.data()[position].dim)
        self.add(call, position, keys, rows)
        return rows

    cdef cnp.ndarray add_batch(self, Call call, size_t position, given_keys, given_grads):
        cdef cnp.ndarray keys = checked_keys(given_keys)
        cdef cnp.ndarray grads = checked_grads(given_grads, keys, self.layouts.data()[position].dim)
        self.add(call, position, keys, grads)
        return grads

    cdef add(self, Call call, size_t position, cnp.ndarray keys, cnp.ndarray floats):
        """Gives the first shard all of a table's rows, until the packer deals them out.

        The call keeps `keys` alive. The caller puts `floats` in the call's `rows`.
        """
        cdef const Layout* layout = &self.layouts.data()[position]
        call.borrow(keys)
        call.requests.pieces_end[0] = Piece(
            position, <const uint64_t*>cnp.PyArray_DATA(keys), <char*>cnp.PyArray_DATA(floats),
            cnp.PyArray_SIZE(keys), layout.dim, 0, layout.by_hash,
            self.packer.is_narrow and not layout.is_dense,
        )
        call.requests.pieces_end += 1

    cdef Magnitude pack_step(self, Call call) except -1:
        """Checks a listed step's gradients, and packs them if that is best. Returns their peak."""
        cdef Split split = self.packer.split_of_step(call)
        if split is None:
            return self.checked_peak(call)
        cdef Magnitude peak = self.packer.pack_step(call, split)
        if peak >= kInfinite:
            self.check_finite(call)
            # Only a sum has overflowed. The server refuses that, as it does if it makes the sum.
            split = self.packer.plain_split(call)
            peak = self.packer.pack_step(call, split)
        self.packer.deal(call, split)
        return peak

    cdef Magnitude checked_peak(self, Call call) except -1:
        cdef Magnitude peak = 0
        cdef Piece piece
        for piece in call.requests.pieces[:count_pieces(call.requests)]:
            peak = max(peak, peak_in(<const float*>piece.floats, piece.rows * piece.dim))
        # A call has under 2^32 terms, so with a smaller peak no sum can round to infinity.
        if peak >= (kInfiniteIfNarrowed - (33 << 23) if self.packer.is_narrow else kInfinite):
            self.check_finite(call)
        return peak

    cdef check_finite(self, Call call):
        """Raises for the first table of a listed step that has a value which cannot be sent."""
        cdef Piece* pieces = call.requests.pieces
        for n, keys in enumerate(call.all_borrowed()):
            name = self.names[pieces[n].table]
            grads = call.rows[name] if type(call.rows) is dict else call.rows
            if keys.size and (
                fault := not_finite(keys, grads, pieces[n].is_narrow, self.header.rank)
            ):
                if type(call.rows) is dict:
                    name_table(fault, name)
                raise fault

    cdef dict flat_arrays(self, Call call, bint copies_floats):
        """Returns a listed call's keys and floats by table name. The keys are always copies."""
        cdef dict flat = {}
        cdef cnp.ndarray keys
        cdef Piece piece
        for piece in call.requests.pieces[:count_pieces(call.requests)]:
            name, keys = self.names[piece.table], np.empty(piece.rows, np.uint64)
            memcpy(cnp.PyArray_DATA(keys), piece.keys, piece.rows * KEY_BYTES)
            floats = call.rows[name] if type(call.rows) is dict else call.rows
            floats = floats.reshape(-1, piece.dim)
            flat[name] = keys, floats.copy() if copies_floats else floats
        return flat

    cdef address(self, Call call, Shape shape, uint16_t op, int64_t step):
        cdef ShardRequest* request
        cdef size_t shard
        for shard in range(self.count):
            request = &call.requests[shard]
            request.shape, request.header = shape, self.header
            request.frame.op, request.frame.tag = op, self.ticket
            request.frame.table = self.ids.data()[shard]
            request.header.session, request.header.step = self.shards.data()[shard].session, step

    cdef plan_chunks(self, ShardRequest* request, const Shard* shard):
        cdef size_t sections = min(count_pieces(request), CHUNK_SECTIONS_MAX)
        cdef size_t limit = min(shard.chunk_bytes, shard.frame_bytes - directory_bytes(sections))
        cdef Cursor cursor = Cursor(request.pieces, 0)
        cdef size_t room, chunks = 0
        request.chunk_bytes = limit - min(limit, <size_t>HEADER_BYTES)
        while not chunks or cursor.piece != request.pieces_end:
            room = request.chunk_bytes
            if not take_rows(request, &cursor, &room, NULL) and sections:
                cause = f"chunk_bytes is {limit:,}"
                if limit < shard.chunk_bytes:
                    cause = f"frame_bytes leaves room for {limit:,}"
                raise error(
                    Code.LIMIT_EXCEEDED,
                    f"one row of dim {cursor.piece.dim} makes a payload of "
                    f"{HEADER_BYTES + KEY_BYTES + row_bytes_of(cursor.piece):,} bytes, but the "
                    f"server's limit {cause}; raise it",
                )
            chunks += 1
        if chunks > CHUNKS_LIMIT:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"this step makes {chunks:,} chunks, and the most is {<size_t>CHUNKS_LIMIT:,}; use "
                "smaller steps, or raise the server's limit chunk_bytes",
            )
        request.header.chunks = chunks


cdef size_t keys_that_fit(size_t frame_bytes, size_t tables) noexcept:
    cdef size_t before_keys = HEADER_BYTES + directory_bytes(tables)
    return (frame_bytes - min(before_keys, frame_bytes)) // KEY_BYTES


cdef object too_many_keys(size_t keys, size_t keys_max):
    return error(
        Code.LIMIT_EXCEEDED,
        f"this pull has {keys:,} keys for one shard, which takes {keys_max:,}; pull fewer at a "
        "time, or raise the server's limit frame_bytes",
    )


def not_in_session(name, names):
    listed = ", ".join([repr(each) for each in list(names)[:8]])
    if len(names) > 8:
        listed += ", ..."
    return ValueError(f"{name!r} names none of the session's tables, which are {listed}")


def name_table(fault, name):
    """Starts an error's message with the table that it is about."""
    if isinstance(fault, StepwireError):
        fault.message = f"table {name!r}: {fault.message}"
    elif len(fault.args) == 1:
        fault.args = (f"table {name!r}: {fault.args[0]}",)


cdef dict checked_names(given, str what):
    """Returns a copy, since another thread may change the caller's while arrays are converted."""
    if type(given) is dict:
        return (<dict>given).copy()
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by table name, not {type(given).__name__}")
    return dict(given)


cdef check_pulled(dict outs, dict keys):
    if outs is not None:
        for name in outs:
            if name not in keys:
                raise ValueError(f"out has an array for {name!r}, which this pull has no keys for")


cdef copy_keys(Call call):
    cdef ShardRequest* request = call.requests
    cdef Piece* piece = request.pieces
    cdef cnp.npy_intp size = count_rows(request)
    call.split = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT64, 0)
    cdef uint64_t* out = <uint64_t*>cnp.PyArray_DATA(call.split)
    while piece != request.pieces_end:
        memcpy(out, piece.keys, piece.rows * KEY_BYTES)
        piece.keys = out
        out += piece.rows
        piece += 1


cdef void drop_empty_pieces(ShardRequest* request) noexcept:
    cdef size_t n, kept = 0
    for n in range(count_pieces(request)):
        if request.pieces[n].rows:
            request.pieces[kept] = request.pieces[n]
            kept += 1
    request.pieces_end = request.pieces + kept


cdef void name_by_id(ShardRequest* request, const uint64_t* ids, size_t stride) noexcept:
    cdef size_t n
    request.frame.table = 0
    for n in range(count_pieces(request)):
        request.pieces[n].table = ids[request.pieces[n].table * stride]
