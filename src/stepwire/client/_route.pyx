"""Turns a caller's arrays into a call: checks them, shares them among shards, plans the chunks."""

cimport numpy as cnp
from libc.stdint cimport UINT32_MAX, int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from csrc.base cimport Array
from csrc.kernels cimport first_not_finite
from csrc.shard cimport partition
from stepwire.client._call cimport Call, Part, Shape, Stage
from stepwire.wire._codec cimport (
    COMMIT_BYTES, KEY_BYTES, QUERY, SUBMIT, Commit, encode_header, payload_bytes
)
from stepwire.wire._codes cimport Code, Op

import numpy as np

from stepwire.wire._arrays import as_floats, as_keys
from stepwire.wire._codec import CHUNKS_MAX
from stepwire.wire._errors import error

cnp.import_array()

cdef enum:
    DIMENSIONS_MAX = 64
    # Below this many floats, checking them is quicker than handing the GIL over.
    BRIEF_FLOATS = 16384

cdef size_t chunks_max = CHUNKS_MAX

ctypedef struct Shard:
    uint64_t table, session
    size_t chunk_bytes, frame_bytes


cdef inline bint is_plain(object array, int kind):
    """Whether it is an array of this type whose memory can be used as it is."""
    return (
        cnp.PyArray_CheckExact(array)
        and cnp.PyArray_TYPE(<cnp.ndarray>array) == kind
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>array)
    )


cdef bint has_row_per_key(cnp.ndarray rows, cnp.ndarray keys, uint32_t dim) noexcept:
    cdef int axis, axes = cnp.PyArray_NDIM(keys)
    if cnp.PyArray_NDIM(rows) != axes + 1 or cnp.PyArray_DIM(rows, axes) != dim:
        return False
    for axis in range(axes):
        if cnp.PyArray_DIM(rows, axis) != cnp.PyArray_DIM(keys, axis):
            return False
    return True


cdef void lend(Call call, cnp.ndarray rows) noexcept:
    """Gives the call the array that it fills, or sends."""
    cdef size_t shard
    call.rows = rows
    for shard in range(call.count):
        call.parts[shard].floats = <char*>cnp.PyArray_DATA(rows)


cdef class Route:
    """The way to one table's shards and, after take_seat(), to one seat of a session on them."""

    cdef Array[Shard] shards
    cdef size_t count
    cdef uint32_t dim
    cdef bint by_hash
    cdef uint64_t ticket
    cdef Commit header

    def __cinit__(self, uint32_t dim, bint by_hash, tables, welcomes):
        self.dim, self.by_hash, self.count = dim, by_hash, len(tables)
        if not self.shards.reserve(self.count):
            raise MemoryError
        for shard, (table, welcome) in enumerate(zip(tables, welcomes)):
            self.shards.data()[shard] = Shard(table, 0, welcome.chunk_bytes, welcome.frame_bytes)

    def take_seat(self, sessions, uint64_t ticket, uint32_t rank, terms):
        self.ticket = ticket
        self.header = Commit(
            0, 0, rank, terms.world, self.dim, 0, 0, 1, QUERY, 0, terms.divisor, 1
        )
        for shard, session in enumerate(sessions):
            self.shards.data()[shard].session = session

    def bare_payload(self, size_t shard, uint32_t kind, int64_t step):
        """A query or a close."""
        cdef char payload[COMMIT_BYTES]
        cdef Commit header = self.header
        header.session, header.kind, header.step = self.shards.data()[shard].session, kind, step
        encode_header(&header, payload)
        return payload[:COMMIT_BYTES]

    def pull(self, given_keys, out, uint16_t op, int64_t step=0, bint own_keys=False):
        """The rows will be in the call's `rows`. With `own_keys` the caller may reuse its array."""
        cdef cnp.ndarray keys = self.checked_keys(given_keys)
        if own_keys:
            keys = keys.copy()
        cdef Call call = self.share(keys, Shape.PULL, op, step)
        cdef size_t shard, keys_max
        for shard in range(self.count):
            keys_max = (self.shards.data()[shard].frame_bytes - COMMIT_BYTES) // KEY_BYTES
            if call.parts[shard].rows > keys_max:
                raise error(
                    Code.LIMIT_EXCEEDED,
                    f"this pull has {call.parts[shard].rows:,} keys for one shard, which takes "
                    f"{keys_max:,}; pull fewer at a time, or raise the server's limit frame_bytes",
                )
        lend(call, self.new_rows(keys) if out is None else self.checked_out(out, keys))
        return call

    def submit(self, given_keys, given_grads, int64_t step, float learning_rate, uint16_t merged=0):
        """An asynchronous submit also stands for the `merged` steps before `step`."""
        cdef cnp.ndarray keys = self.checked_keys(given_keys)
        cdef cnp.ndarray grads = self.checked_grads(given_grads, keys)
        cdef Call call = self.share(keys, Shape.SUBMIT, <uint16_t>Op.COMMIT, step)
        lend(call, grads)
        cdef size_t row_bytes = payload_bytes(1, self.dim) - COMMIT_BYTES
        cdef size_t shard, chunk_bytes, chunks
        cdef Part* part
        for shard in range(self.count):
            part, chunk_bytes = &call.parts[shard], self.shards.data()[shard].chunk_bytes
            if chunk_bytes < COMMIT_BYTES + row_bytes:
                raise error(
                    Code.LIMIT_EXCEEDED,
                    f"one row of dim {self.dim} makes a payload of {COMMIT_BYTES + row_bytes:,} "
                    f"bytes, but the server's limit chunk_bytes is {chunk_bytes:,}; raise it",
                )
            part.rows_per_chunk = (chunk_bytes - COMMIT_BYTES) // row_bytes
            chunks = max((part.rows + part.rows_per_chunk - 1) // part.rows_per_chunk, <size_t>1)
            if chunks > chunks_max:
                raise error(
                    Code.LIMIT_EXCEEDED,
                    f"this step makes {chunks:,} chunks, and the most is {chunks_max:,}; use "
                    "smaller steps, or raise the server's limit chunk_bytes",
                )
            part.header.kind, part.header.chunks = SUBMIT, chunks
            part.header.learning_rate, part.frame.status = learning_rate, merged
        return call

    def checked_batch(self, given_keys, given_grads):
        """Checks as submit() does, and returns flat views."""
        keys = self.checked_keys(given_keys)
        grads = self.checked_grads(given_grads, keys)
        return keys.reshape(-1).view(np.uint64), grads.reshape(-1, self.dim)

    def checked_pull(self, given_keys, out):
        """Checks as pull() does, and returns the keys, flat, and the array for their rows."""
        keys = self.checked_keys(given_keys)
        rows = self.new_rows(keys) if out is None else self.checked_out(out, keys)
        return keys.reshape(-1).view(np.uint64), rows

    cdef cnp.ndarray checked_keys(self, keys):
        if not (is_plain(keys, cnp.NPY_INT64) or is_plain(keys, cnp.NPY_UINT64)):
            keys = as_keys(keys)
        if cnp.PyArray_SIZE(keys) >= UINT32_MAX:
            raise error(Code.LIMIT_EXCEEDED, f"one call takes fewer than {UINT32_MAX:,} keys")
        return keys

    cdef cnp.ndarray checked_grads(self, given, cnp.ndarray keys):
        cdef cnp.ndarray grads = given if is_plain(given, cnp.NPY_FLOAT32) else as_floats(given)
        cdef size_t at, count = cnp.PyArray_SIZE(grads)
        if not has_row_per_key(grads, keys, self.dim) and (count or cnp.PyArray_SIZE(keys)):
            raise ValueError(self.wrong_shape("grads", grads, keys))
        cdef const float* values = <const float*>cnp.PyArray_DATA(grads)
        if count < BRIEF_FLOATS:
            at = first_not_finite(values, count)
        else:
            with nogil:
                at = first_not_finite(values, count)
        if at < count:
            raise error(
                Code.NOT_FINITE,
                f"rank {self.header.rank}'s gradient for key {keys.flat[at // self.dim]} has "
                f"{values[at]} in float32; nothing was sent, and the session is still open",
            )
        return grads

    cdef cnp.ndarray checked_out(self, out, cnp.ndarray keys):
        if not is_plain(out, cnp.NPY_FLOAT32):
            if not hasattr(out, "__array__"):
                raise TypeError(f"out must be a float32 array, not {type(out).__name__}")
            out = np.asarray(out)
            if not is_plain(out, cnp.NPY_FLOAT32):
                raise ValueError("out must be a C-contiguous float32 array")
        if not cnp.PyArray_ISWRITEABLE(out):
            raise ValueError("out must be writable")
        if not has_row_per_key(out, keys, self.dim):
            raise ValueError(self.wrong_shape("out", out, keys))
        return out

    cdef str wrong_shape(self, str name, object rows, object keys):
        return (
            f"{name} must have shape {(*keys.shape, self.dim)}, a row of the table's dim for each "
            f"key, not {rows.shape}"
        )

    cdef cnp.ndarray new_rows(self, cnp.ndarray keys):
        cdef cnp.npy_intp shape[DIMENSIONS_MAX + 1]
        cdef int axes = cnp.PyArray_NDIM(keys)
        if axes:  # A scalar's dimensions are NULL, which memcpy must not get.
            memcpy(shape, cnp.PyArray_DIMS(keys), axes * sizeof(cnp.npy_intp))
        shape[axes] = self.dim
        return cnp.PyArray_EMPTY(axes + 1, shape, cnp.NPY_FLOAT32, 0)

    cdef Call share(self, cnp.ndarray keys, Shape shape, uint16_t op, int64_t step):
        cdef Call call = Call.__new__(Call, self.count)
        cdef Part* part
        cdef size_t shard
        for shard in range(self.count):
            part = &call.parts[shard]
            part.shape, part.dim = shape, self.dim
            part.frame.op, part.frame.ticket = op, self.ticket
            part.frame.table = self.shards.data()[shard].table
            part.header = self.header
            part.header.session, part.header.step = self.shards.data()[shard].session, step
        if self.count == 1:
            call.parts.keys = <const char*>cnp.PyArray_DATA(keys)
            call.parts.rows = cnp.PyArray_SIZE(keys)
            call.borrowed = keys
        else:
            call.borrowed = self.group_by_shard(keys.copy(), call)
        return call

    cdef object group_by_shard(self, cnp.ndarray keys, Call call):
        """Points each part at its keys, and returns the arrays that hold them."""
        cdef size_t shard, total = cnp.PyArray_SIZE(keys)
        cdef cnp.ndarray grouped = np.empty(total, np.uint64)
        cdef cnp.ndarray positions = np.empty(total, np.uint32)
        cdef cnp.ndarray bounds = np.empty(self.count + 1, np.uintp)
        cdef uint64_t* grouped_data = <uint64_t*>cnp.PyArray_DATA(grouped)
        cdef uint32_t* positions_data = <uint32_t*>cnp.PyArray_DATA(positions)
        cdef size_t* starts = <size_t*>cnp.PyArray_DATA(bounds)
        with nogil:
            partition(
                <const uint64_t*>cnp.PyArray_DATA(keys), total, self.count, self.by_hash,
                grouped_data, positions_data, starts,
            )
        for shard in range(self.count):
            call.parts[shard].keys = <const char*>(grouped_data + starts[shard])
            call.parts[shard].positions = positions_data + starts[shard]
            call.parts[shard].rows = starts[shard + 1] - starts[shard]
            if call.parts[shard].rows == 0 and call.parts[shard].shape == Shape.PULL:
                call.parts[shard].stage = Stage.ANSWERED
        return grouped, positions
