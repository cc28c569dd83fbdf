"""Turns a caller's arrays into a call: splits them among the shards, and plans the chunks."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from csrc.kernels cimport Magnitude
from csrc.shard cimport partition
from stepwire.client.rpc._arrays cimport checked_grads, checked_keys, rows_for
from stepwire.client.rpc._call cimport (
    CHUNK_SECTIONS_MAX, Call, Cursor, Piece, ShardRequest, Shape, Stage, take_rows
)
from stepwire.wire._codes cimport Code, Op
from stepwire.wire.native cimport (
    CHUNKS_LIMIT, HEADER_BYTES, KEY_BYTES, QUERY, SUBMIT, WireHeader, directory_bytes,
    encode_header, payload_bytes,
)

from collections.abc import Mapping

import numpy as np

from stepwire.wire._errors import StepwireError, error

cnp.import_array()


cdef class Route:
    """The way to some tables' shards and, after take_seat(), to one seat of a session on them.

    With `by_name`, callers give and get a mapping from tables' names. Otherwise there is one table,
    and they give and get its arrays. The methods that end in `_tables` always use names.
    """

    def __cinit__(self, tables, welcomes, bint by_name):
        cdef size_t position, shard
        self.count, self.positions = len(welcomes), {}
        self.only_name = None if by_name else tables[0].name
        if not (
            self.shards.reserve(self.count) and self.layouts.reserve(len(tables))
            and self.ids.reserve(self.count * len(tables))
        ):
            raise MemoryError
        for shard, welcome in enumerate(welcomes):
            self.shards.data()[shard] = Shard(0, welcome.chunk_bytes, welcome.frame_bytes)
            self.keys_max = max(self.keys_max, (welcome.frame_bytes - HEADER_BYTES) // KEY_BYTES)
        for position, table in enumerate(tables):
            self.positions[table.name], settings = position, table.settings
            self.layouts.data()[position] = Layout(settings.dim, settings.partition == "hash")
            for shard in range(self.count):
                self.ids.data()[position * self.count + shard] = table.ids[shard]

    def take_seat(self, sessions, uint64_t ticket, uint32_t rank, terms):
        self.ticket = ticket
        self.header = WireHeader(
            0, 0, rank, terms.world, self.layouts.data().dim, 0, 0, 1, QUERY, 0, terms.divisor, 1
        )
        for shard, session in enumerate(sessions):
            self.shards.data()[shard].session = session

    def bare_payload(self, size_t shard, uint32_t kind, int64_t step):
        """A query or a close."""
        cdef char payload[HEADER_BYTES]
        cdef WireHeader header = self.header
        header.session, header.kind, header.step = self.shards.data()[shard].session, kind, step
        encode_header(&header, payload)
        return payload[:HEADER_BYTES]

    cpdef Call pull(self, keys, out, uint16_t op, int64_t step=0, bint own_keys=False):
        """The rows will be in the call's `rows`. With `own_keys` the caller may reuse its keys.

        `op` is one for a single table. By name, this is always a session's pull.
        """
        if self.only_name is None:
            return self.pull_tables(keys, out, <uint16_t>Op.PULL_SESSION_TABLES, step, own_keys)
        cdef cnp.ndarray array = self.checked_keys_to_pull(keys)
        cdef Call call = Call.__new__(Call, self.count, 1)
        call.borrowed, call.rows = array, rows_for(array, out, self.layouts.data().dim)
        self.add(call, 0, array, <cnp.ndarray>call.rows, 0)
        self.finish_pull(call, op, step, own_keys, False)
        return call

    cpdef Call pull_tables(
        self, keys, out, uint16_t op, int64_t step=0, bint own_keys=False, bint initial=False
    ):
        cdef dict given = self.checked_names(keys, "keys"), rows = {}
        cdef dict outs = None if out is None else self.checked_names(out, "out")
        cdef Call call = Call.__new__(Call, self.count, len(given))
        cdef list borrowed = []
        check_pulled(outs, given)
        for name, each in given.items():
            borrowed.append(checked := self.checked_pull_of(name, each, outs))
            rows[name] = checked[1]
            self.add(call, self.position_of(name), checked[0], checked[1], 0)
        call.borrowed, call.rows = borrowed, rows
        self.finish_pull(call, op, step, own_keys, initial)
        return call

    cpdef Call submit(self, keys, grads, int64_t step, dict rates):
        """By name, `keys` maps each table to its keys and gradients, and `grads` is not used."""
        if self.only_name is None:
            return self.submit_tables(keys, step, rates)
        cdef cnp.ndarray array = checked_keys(keys)
        cdef Call call = Call.__new__(Call, self.count, 1)
        call.borrowed = array
        call.rows = checked_grads(
            grads, array, self.layouts.data().dim, self.header.rank, &call.requests.peak
        )
        self.add(call, 0, array, <cnp.ndarray>call.rows, rates[self.only_name])
        self.finish_submit(call, step, 0)
        return call

    cpdef Call submit_tables(self, batches, int64_t step, dict rates, uint16_t earlier_steps=0):
        """An asynchronous submit also stands for the `earlier_steps` before `step`."""
        cdef dict given = self.checked_names(batches, "batches")
        cdef Call call = Call.__new__(Call, self.count, len(given))
        cdef list borrowed = []
        for name, batch in given.items():
            borrowed.append(checked := self.checked_batch_of(name, batch, &call.requests.peak))
            self.add(call, self.position_of(name), checked[0], checked[1], rates[name])
        call.borrowed = borrowed
        self.finish_submit(call, step, earlier_steps)
        return call

    def copied_batches(self, keys, grads):
        """Checks as submit() does, and returns flat copies of each table's keys and gradients."""
        given = keys if self.only_name is None else {self.only_name: (keys, grads)}
        cdef Magnitude peak = 0
        copies = {}
        for name, batch in self.checked_names(given, "batches").items():
            keys, grads = self.checked_batch_of(name, batch, &peak)
            dim = self.layouts.data()[self.position_of(name)].dim
            copies[name] = keys.flatten().view(np.uint64), grads.reshape(-1, dim).copy()
        return copies

    def checked_pull(self, keys, out):
        """Checks as pull() does. Returns each table's keys and rows, flat, and the result."""
        if self.only_name is not None:
            keys, out = {self.only_name: keys}, {self.only_name: out}
        cdef dict given = self.checked_names(keys, "keys"), flat = {}, result = {}
        cdef dict outs = None if out is None else self.checked_names(out, "out")
        check_pulled(outs, given)
        for name, each in given.items():
            keys, result[name] = self.checked_pull_of(name, each, outs)
            dim = self.layouts.data()[self.position_of(name)].dim
            flat[name] = keys.reshape(-1).view(np.uint64), result[name].reshape(-1, dim)
        return flat, (result if self.only_name is None else result[self.only_name])

    cdef dict checked_names(self, given, str what):
        # It is a copy, since another thread may change the caller's while arrays are converted.
        if type(given) is dict:
            return (<dict>given).copy()
        if not isinstance(given, Mapping):
            raise TypeError(f"{what} must be a dict by table name, not {type(given).__name__}")
        return dict(given)

    cdef size_t position_of(self, name) except? 0:
        position = self.positions.get(name)
        if position is None:
            raise not_in_session(name, self.positions)
        return position

    cdef cnp.ndarray checked_keys_to_pull(self, keys):
        """Refuses what no split could fit, before any memory is taken for its rows."""
        cdef cnp.ndarray array = checked_keys(keys)
        cdef size_t size = cnp.PyArray_SIZE(array)
        if size > self.count * self.keys_max:
            raise too_many_keys((size - 1) // self.count + 1, self.keys_max)
        return array

    cdef tuple checked_batch_of(self, name, batch, Magnitude* peak):
        cdef uint32_t dim = self.layouts.data()[self.position_of(name)].dim
        cdef cnp.ndarray keys
        try:
            if not isinstance(batch, (tuple, list)) or len(batch) != 2:
                raise TypeError("a batch must be a pair of keys and gradients")
            keys = checked_keys(batch[0])
            return keys, checked_grads(batch[1], keys, dim, self.header.rank, peak)
        except (TypeError, ValueError, StepwireError) as fault:
            if self.only_name is None:
                name_table(fault, name)
            raise

    cdef tuple checked_pull_of(self, name, keys, dict outs):
        cdef uint32_t dim = self.layouts.data()[self.position_of(name)].dim
        cdef cnp.ndarray array
        try:
            array = self.checked_keys_to_pull(keys)
            return array, rows_for(array, None if outs is None else outs.get(name), dim)
        except (TypeError, ValueError, StepwireError) as fault:
            if self.only_name is None:
                name_table(fault, name)
            raise

    cdef void add(
        self, Call call, size_t position, cnp.ndarray keys, cnp.ndarray floats, float rate
    ) noexcept:
        """Gives the first shard all of a table's rows, until address() deals them out."""
        call.requests.pieces_end[0] = Piece(
            position, <const uint64_t*>cnp.PyArray_DATA(keys), <char*>cnp.PyArray_DATA(floats),
            NULL, cnp.PyArray_SIZE(keys), self.layouts.data()[position].dim, rate,
        )
        call.requests.pieces_end += 1

    cdef finish_pull(self, Call call, uint16_t op, int64_t step, bint own_keys, bint initial):
        cdef ShardRequest* request
        cdef size_t shard, keys, keys_max, before_keys, frame_bytes
        self.address(call, Shape.PULL, op, step, own_keys)
        for shard in range(self.count):
            request = &call.requests[shard]
            request.frame.status = initial
            keys = drop_empty_pieces(request)
            before_keys = HEADER_BYTES
            if <Op>op in (Op.PULL_TABLES, Op.PULL_SESSION_TABLES):
                before_keys += directory_bytes(request.pieces_end - request.pieces)
            frame_bytes = self.shards.data()[shard].frame_bytes
            keys_max = (frame_bytes - min(before_keys, frame_bytes)) // KEY_BYTES
            if keys > keys_max:
                raise too_many_keys(keys, keys_max)
            if not keys and self.count > 1:
                request.shape, request.stage = Shape.UNASKED, Stage.ANSWERED
            if <Op>op == Op.PULL_TABLES:
                name_by_id(request, self.ids.data() + shard, self.count)

    cdef finish_submit(self, Call call, int64_t step, uint16_t earlier_steps):
        cdef size_t shard
        self.address(call, Shape.SUBMIT, <uint16_t>Op.STEP, step, False)
        for shard in range(self.count):
            call.requests[shard].frame.status = earlier_steps
            call.requests[shard].header.kind = SUBMIT
            self.plan_chunks(&call.requests[shard], &self.shards.data()[shard])

    cdef address(self, Call call, Shape shape, uint16_t op, int64_t step, bint own_keys):
        cdef ShardRequest* request
        cdef size_t shard
        for shard in range(self.count):
            request = &call.requests[shard]
            request.shape, request.header = shape, self.header
            request.frame.op, request.frame.tag = op, self.ticket
            request.frame.table = self.ids.data()[shard]
            request.header.session, request.header.step = self.shards.data()[shard].session, step
        if self.count == 1 and not own_keys:
            return
        # The keys are copied for several shards too, since they are then read twice.
        cdef size_t total = count_rows(call.requests)
        cdef cnp.npy_intp size = total * KEY_BYTES
        if self.count > 1:
            size += total * (KEY_BYTES + sizeof(uint32_t)) + (self.count + 1) * sizeof(size_t)
        cdef cnp.ndarray room = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
        cdef char* start = <char*>cnp.PyArray_DATA(room)
        call.borrowed = call.borrowed, room
        copy_keys(call.requests, <uint64_t*>start)
        if self.count > 1:
            with nogil:
                self.group_by_shard(call, total, start + total * KEY_BYTES)

    cdef void group_by_shard(self, Call call, size_t total, char* room) noexcept nogil:
        """Gives every shard a piece of each table, with keys and positions that lie in `room`."""
        cdef uint64_t* grouped = <uint64_t*>room
        cdef size_t* starts = <size_t*>(grouped + total)
        cdef uint32_t* positions = <uint32_t*>(starts + self.count + 1)
        cdef size_t n, shard, tables = call.requests.pieces_end - call.requests.pieces
        cdef Piece whole
        for n in range(tables):
            whole = call.requests.pieces[n]
            partition(
                whole.keys, whole.rows, self.count, self.layouts.data()[whole.table].by_hash,
                grouped, positions, starts,
            )
            for shard in range(self.count):
                call.requests[shard].pieces[n] = Piece(
                    whole.table, grouped + starts[shard], whole.floats, positions + starts[shard],
                    starts[shard + 1] - starts[shard], whole.dim, whole.learning_rate,
                )
            grouped += whole.rows
            positions += whole.rows
        for shard in range(self.count):
            call.requests[shard].pieces_end = call.requests[shard].pieces + tables

    cdef plan_chunks(self, ShardRequest* request, const Shard* shard):
        cdef size_t sections = min(request.pieces_end - request.pieces, CHUNK_SECTIONS_MAX)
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
                    f"{payload_bytes(1, cursor.piece.dim):,} bytes, but the server's limit "
                    f"{cause}; raise it",
                )
            chunks += 1
        if chunks > CHUNKS_LIMIT:
            raise error(
                Code.LIMIT_EXCEEDED,
                f"this step makes {chunks:,} chunks, and the most is {<size_t>CHUNKS_LIMIT:,}; use "
                "smaller steps, or raise the server's limit chunk_bytes",
            )
        request.header.chunks = chunks


cdef object too_many_keys(size_t keys, size_t keys_max):
    return error(
        Code.LIMIT_EXCEEDED,
        f"this pull has {keys:,} keys for one shard, which takes {keys_max:,}; pull fewer at a "
        "time, or raise the server's limit frame_bytes",
    )


def not_in_session(name, names):
    listed = ", ".join([repr(each) for each in list(names)[:8]]) + ", ..." * (len(names) > 8)
    return ValueError(f"{name!r} names none of the session's tables, which are {listed}")


def name_table(fault, name):
    """Starts an error's message with the table that it is about."""
    if isinstance(fault, StepwireError):
        fault.message = f"table {name!r}: {fault.message}"
    elif len(fault.args) == 1:
        fault.args = (f"table {name!r}: {fault.args[0]}",)


cdef check_pulled(dict outs, dict keys):
    if outs is not None:
        for name in outs:
            if name not in keys:
                raise ValueError(f"out has an array for {name!r}, which this pull has no keys for")


cdef size_t count_rows(const ShardRequest* request) noexcept:
    cdef size_t n, rows = 0
    for n in range(<size_t>(request.pieces_end - request.pieces)):
        rows += request.pieces[n].rows
    return rows


cdef void copy_keys(ShardRequest* request, uint64_t* out) noexcept:
    cdef Piece* piece = request.pieces
    while piece != request.pieces_end:
        memcpy(out, piece.keys, piece.rows * KEY_BYTES)
        piece.keys = out
        out += piece.rows
        piece += 1


cdef size_t drop_empty_pieces(ShardRequest* request) noexcept:
    """Returns the rows of the others."""
    cdef size_t n, kept = 0
    for n in range(<size_t>(request.pieces_end - request.pieces)):
        request.pieces[kept] = request.pieces[n]
        kept += request.pieces[n].rows != 0
    request.pieces_end = request.pieces + kept
    return count_rows(request)


cdef void name_by_id(ShardRequest* request, const uint64_t* ids, size_t stride) noexcept:
    cdef size_t n
    request.frame.table = 0
    for n in range(<size_t>(request.pieces_end - request.pieces)):
        request.pieces[n].table = ids[request.pieces[n].table * stride]
