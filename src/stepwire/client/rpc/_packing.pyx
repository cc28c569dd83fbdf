"""Packs a call: each distinct key travels once, and each shard's rows lie together.

Packing is one copy, between the caller's arrays and memory that a server on shm:// uses where it
lies. A rank's sums are those that the server would have made, so in float32 it changes no bit.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, memcpy
from libcpp cimport bool

from csrc.kernels cimport Magnitude, Spread, kInfinite, kInfiniteIfNarrowed, narrow, sum_by_place
from csrc.merge cimport search_words
from csrc.shard cimport TableSplit, split_keys
from stepwire._memory._recycling cimport new_array
from stepwire.client.rpc._area cimport Area
from stepwire.client.rpc._call cimport (
    IN_PLACE_BYTES_MIN, Call, Piece, ShardRequest, count_floats, count_pieces, count_rows,
    row_bytes_of,
)

cnp.import_array()

cdef enum:
    # Fewer keys than this take no longer to send than to search for repeats.
    SEARCHED_KEYS_MIN = 256
    # Repeats are worth a copy of the rows if more than one key in so many is a repeat.
    KEYS_PER_REPEAT = 16
    # After a search has found few repeats, so many calls do without one.
    SKIPPED_SEARCHES = 15
    # A pull's split is kept for the step that follows it, at 21 bytes a key.
    KEPT_KEYS_MAX = 4 << 20
    # Below this many keys, the work is quicker than handing the GIL over.
    BRIEF_KEYS = 1024
    LINE_BYTES = 64


@cython.final
cdef class Split:
    """A copy of a call's keys, and which of them go to each shard. It never changes."""

    cdef fill(self, const ShardRequest* listed, size_t shards, bint finds_repeats):
        cdef size_t n, most = 0, count = count_pieces(listed), given = count_rows(listed)
        self.count, self.given = count, given
        self.memory = new_bytes(
            count * (sizeof(TableSplit) + (shards + 2) * sizeof(size_t))
            + given * (2 * sizeof(uint64_t) + sizeof(uint32_t) + sizeof(bool))
        )
        self.tables = <TableSplit*>cnp.PyArray_DATA(self.memory)
        self.positions = <uint64_t*>(self.tables + count)
        cdef size_t* starts = <size_t*>(self.positions + count)
        cdef uint64_t* keys = <uint64_t*>(starts + count * (shards + 1))
        cdef uint32_t* places = <uint32_t*>(keys + 2 * given)
        cdef bool* is_repeat = <bool*>(places + given)
        cdef size_t rows
        for n in range(count):
            rows, self.positions[n] = listed.pieces[n].rows, listed.pieces[n].table
            self.tables[n] = TableSplit(rows, keys, keys + rows, starts, places, is_repeat)
            keys, starts, most = keys + 2 * rows, starts + shards + 1, max(most, rows)
            places, is_repeat = places + rows, is_repeat + rows
        cdef cnp.ndarray room = new_bytes(search_words(most) * sizeof(uint32_t))
        cdef uint32_t* words = <uint32_t*>cnp.PyArray_DATA(room)
        if given < BRIEF_KEYS:
            self.travelling = split_all(self.tables, listed, shards, finds_repeats, words)
        else:
            with nogil:
                self.travelling = split_all(self.tables, listed, shards, finds_repeats, words)

    cdef bint is_of(self, const ShardRequest* listed) noexcept:
        cdef const Piece* piece
        cdef size_t n
        if count_pieces(listed) != self.count:
            return False
        for n in range(self.count):
            piece = &listed.pieces[n]
            if piece.table != self.positions[n] or piece.rows != self.tables[n].count:
                return False
            if memcmp(piece.keys, self.tables[n].given, piece.rows * sizeof(uint64_t)):
                return False
        return True

    cdef bint has_many_repeats(self) noexcept:
        return (self.given - self.travelling) * KEYS_PER_REPEAT > self.given


@cython.final
cdef class Packer:
    """Takes calls whose first shard has all their pieces. It leaves one shard's alone if it can.

    Only a seat's calls are packed in shared memory, so that a reader needs no area.
    """

    def __cinit__(self, buffers, size_t shards):
        self.buffers, self.shards = buffers, shards

    cdef bint pack_pull(self, Call call, bint may_share) except -1:
        """False if the rows go straight to the caller's arrays."""
        cdef bint is_needed = self.shards > 1 or self.is_narrow
        if not is_needed and self.is_in_place(call.requests):
            return False
        cdef Split split = self.split_of(call.requests, is_needed)
        if split is None:
            return False
        if self.has_seat and split is not self.latest and split.given <= KEPT_KEYS_MAX:
            self.latest, self.earlier = split, self.latest
        if not (is_needed or split.has_many_repeats()):
            return False
        cdef char* packed = self.take_room(call, split, self.shares and may_share)
        cdef const Piece* whole
        cdef size_t n
        for n in range(split.count):
            whole = &call.requests.pieces[n]
            call.spreads[n] = Spread(
                packed, split.tables[n].places, whole.rows, whole.dim, whole.is_narrow,
                <float*>whole.floats,
            )
            packed += packed_bytes(split.tables[n].starts[self.shards], whole)
        call.spread_count = split.count
        self.deal(call, split)
        return True

    cdef Split split_of_step(self, Call call):
        """None if the gradients are best sent from where they lie."""
        cdef bint is_needed = self.shards > 1 or self.is_narrow
        if not is_needed and self.is_in_place(call.requests):
            return None
        if self.shares and count_floats(call.requests) * sizeof(float) >= IN_PLACE_BYTES_MIN:
            is_needed = True  # That saves the server its copy, and us a pass to check them.
        cdef Split split = self.split_of(call.requests, is_needed)
        return split if is_needed or (split is not None and split.has_many_repeats()) else None

    cdef bint is_in_place(self, const ShardRequest* listed) except -1:
        """Whether the only shard can use the caller's arrays where they lie."""
        if count_floats(listed) * sizeof(float) < IN_PLACE_BYTES_MIN:
            return False
        cdef Area area = self.buffers.area
        return area is not None and not area.is_pinned and area.holds_all(listed)

    cdef Split plain_split(self, Call call):
        """A split in which every key travels."""
        cdef Split split = Split.__new__(Split)
        split.fill(call.requests, self.shards, False)
        return split

    cdef Magnitude pack_step(self, Call call, Split split) except -1:
        """Sums the gradients in the call's `packed`, for deal(). Returns the peak of the sums."""
        cdef char* room = self.take_room(call, split, self.shares)
        if split.given < BRIEF_KEYS and count_floats(call.requests) < 16 * BRIEF_KEYS:
            return sum_all(split.tables, call.requests, self.shards, room)
        with nogil:
            peak = sum_all(split.tables, call.requests, self.shards, room)
        return peak

    cdef Split split_of(self, const ShardRequest* listed, bint is_needed):
        """None if no split `is_needed`, and a search for repeats is unlikely to pay."""
        if self.latest is not None and self.latest.is_of(listed):
            return self.latest
        if self.earlier is not None and self.earlier.is_of(listed):
            return self.earlier
        cdef bint is_long = count_rows(listed) >= SEARCHED_KEYS_MIN
        # A rank's whole sum is rounded, so in bfloat16 the bits depend on finding every repeat.
        cdef bint finds_repeats = self.is_narrow or (is_long and not self.searches_to_skip)
        if not finds_repeats:
            self.searches_to_skip -= is_long
            if not is_needed:
                return None
        cdef Split split = Split.__new__(Split)
        split.fill(listed, self.shards, finds_repeats)
        if finds_repeats:
            self.searches_to_skip = 0 if split.has_many_repeats() else SKIPPED_SEARCHES
        return split

    cdef char* take_room(self, Call call, Split split, bint is_shared) except NULL:
        cdef size_t n, size = 0
        for n in range(split.count):
            size += packed_bytes(split.tables[n].starts[self.shards], &call.requests.pieces[n])
        is_shared = is_shared and size >= IN_PLACE_BYTES_MIN
        call.packed = self.buffers.shared(size) if is_shared else None
        if call.packed is None:
            call.packed = new_bytes(size + LINE_BYTES)
        call.split = split
        return aligned_start(call.packed)

    cdef void deal(self, Call call, Split split) noexcept:
        """Gives every shard a piece of each table, whose rows lie in the call's `packed`."""
        cdef char* room = aligned_start(call.packed)
        cdef const size_t* starts
        cdef size_t n, shard
        cdef Piece whole
        cdef Piece* piece
        for n in range(split.count):
            whole, starts = call.requests.pieces[n], split.tables[n].starts
            for shard in range(self.shards):
                piece = &call.requests[shard].pieces[n]
                piece[0] = whole
                piece.keys = split.tables[n].keys + starts[shard]
                piece.floats = room + starts[shard] * row_bytes_of(&whole)
                piece.rows = starts[shard + 1] - starts[shard]
            room += packed_bytes(starts[self.shards], &whole)
        for shard in range(self.shards):
            call.requests[shard].pieces_end = call.requests[shard].pieces + split.count


cdef cnp.ndarray new_bytes(cnp.npy_intp size):
    return new_array(1, &size, cnp.NPY_UINT8, size)


cdef inline char* aligned_start(cnp.ndarray memory) noexcept:
    return <char*>whole_lines(<size_t>cnp.PyArray_DATA(memory))


cdef inline size_t whole_lines(size_t size) noexcept nogil:
    return (size + LINE_BYTES - 1) // LINE_BYTES * LINE_BYTES


cdef inline size_t packed_bytes(size_t rows, const Piece* whole) noexcept nogil:
    """Sums are made in float32, so a table has room for that."""
    return whole_lines(rows * whole.dim * sizeof(float))


cdef size_t split_all(
    const TableSplit* tables, const ShardRequest* listed, size_t shards, bint finds_repeats,
    uint32_t* room,
) noexcept nogil:
    """Returns how many keys travel."""
    cdef size_t n, travelling = 0
    for n in range(count_pieces(listed)):
        memcpy(tables[n].given, listed.pieces[n].keys, tables[n].count * sizeof(uint64_t))
        split_keys(tables[n], shards, listed.pieces[n].by_hash, finds_repeats, room)
        travelling += tables[n].starts[shards]
    return travelling


cdef Magnitude sum_all(
    const TableSplit* tables, const ShardRequest* listed, size_t shards, char* room
) noexcept nogil:
    """A sum that is not finite as it travels gives kInfinite or more."""
    cdef Magnitude peak = 0
    cdef const Piece* whole
    cdef size_t n, rows
    for n in range(count_pieces(listed)):
        whole, rows = &listed.pieces[n], tables[n].starts[shards]
        peak = max(peak, sum_by_place(
            <const float*>whole.floats, tables[n].places, tables[n].is_repeat, whole.rows,
            whole.dim, <float*>room,
        ))
        if whole.is_narrow and narrow(room, rows * whole.dim, room) >= kInfiniteIfNarrowed:
            peak = max(peak, kInfinite)
        room += packed_bytes(rows, whole)
    return peak
